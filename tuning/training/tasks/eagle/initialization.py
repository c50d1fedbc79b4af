"""Initial weights under which an EAGLE-3 layer already reads its token, and copies from its context.

The newest token reaches the residual only through attention, so most heads start by attending to their own row. The
others start as induction heads, which gradient descent needs far more text to find than to improve.

A token's *code* is its whitened embedding. Some channels of a row's state hold an *n-gram code*, a weighted sum of the
codes of its last few tokens. An induction head extends that by the newest token, looks for an earlier row with the same
n-gram code, and predicts the token that came with that row.
"""

import torch
from torch import Tensor, nn

from outrider.tuning.training.tasks.eagle.layer import EagleLayer

ROPE_THETA = 1e9  # so high that most pairs of a head hardly rotate, and match by content at any distance
_ROTATING = 3 / 8  # the share of pairs that do rotate
_DAMPING = 0.2  # scales the random weights that would swamp the circuits
_OLDER, _REMEMBERED = 0.7, 3  # in an n-gram code: a token's weight relative to the next, and how many tokens count
_SELF_SCORE, _MATCH_SCORE = 12.0, 9.0  # in attention: of a row's own token, and of one matching token
_TOKEN_GAIN, _COPY_GAIN = 2.0, 1.5
_RIDGE = 0.03


@torch.no_grad()
def init_induction_heads(fc: nn.Linear, layer: EagleLayer, texts: list[tuple[Tensor, Tensor]]) -> Tensor:
    """`texts` are whitened states, each with the next token's code. Returns the map from an output to a code."""
    width, dim, half = fc.out_features, layer.dim, layer.dim // 2
    count = min(layer.heads // 3, width // (2 * dim))  # of induction heads
    static = torch.arange(dim)[torch.arange(dim) % half >= int(half * _ROTATING)]
    copied, ngram_channels = slice(count * dim), slice(width - count * len(static), width)
    token, state = torch.eye(2 * width).chunk(2)  # rows that read the two halves of attention's input
    queries, keys, values = layer.qkv.weight.mul_(_DAMPING).unflatten(0, (3, layer.heads, dim))
    outputs = layer.o.weight.mul_(_TOKEN_GAIN).T.unflatten(0, (layer.heads, dim))
    layer.down.weight.mul_(_DAMPING)
    fc.weight.mul_(2)[copied] *= _DAMPING
    outputs[:count] = outputs[:, :, copied] = outputs[:, :, ngram_channels] = 0

    for head in range(count, layer.heads):
        own = token.roll(-head * dim, 0)[:dim]
        queries[head] += own * (gain := (_SELF_SCORE / dim**0.5) ** 0.5)
        keys[head] += own * gain
        values[head] += own
    if not count:
        return torch.zeros(width, width)

    fc.weight[ngram_channels] = _ngram_projection(texts, ngram_channels)
    ngrams, next_ngrams = state[ngram_channels], token[ngram_channels] + _OLDER * state[ngram_channels].roll(1, 0)
    gain = (_MATCH_SCORE * dim**0.5 / len(static)) ** 0.5
    for head, (ngram, next_ngram) in enumerate(zip(ngrams.chunk(count), next_ngrams.chunk(count), strict=True)):
        queries[head, static] += gain * next_ngram
        keys[head, static] += gain * ngram
        values[head] += token[head * dim :][:dim]
        outputs[head] += _COPY_GAIN * token[head * dim :][:dim, :width]
        # These two make the output hold the next level's n-gram code.
        values[count + head, : len(static)] = next_ngram - ngram
        outputs[count + head, : len(static)] += ngram[:, width:]
    return (torch.arange(width) < copied.stop).float().diag()


def _ngram_projection(texts: list[tuple[Tensor, Tensor]], ngram_channels: slice) -> Tensor:
    """The matrix that best maps a row's states to its n-gram code. The token at a row is the code of the row before."""
    inputs, ngrams = [], []
    for states, codes in texts:
        older = [_OLDER**back * codes[:, ngram_channels].roll((back + 1, back), (0, 1)) for back in range(_REMEMBERED)]
        inputs.append(states[_REMEMBERED:])
        ngrams.append(torch.stack(older).sum(0)[_REMEMBERED:])
    rows = torch.cat(inputs).float()
    damped = rows.T @ rows + _RIDGE * max(1, len(rows)) * torch.eye(rows.shape[1])
    return torch.linalg.solve(damped, rows.T @ torch.cat(ngrams).float()).T
