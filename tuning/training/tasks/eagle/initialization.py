"""First weights under which an EAGLE-3 layer already reads its token, and copies from its context.

The newest token reaches the residual only through attention, so most heads start by attending to their own row. The
others start as induction heads, which gradient descent needs far more text to find than to improve. For those, a
row's state holds a *mark*: a code of its last few tokens. The newest token makes the next mark of it, the head looks
for an earlier row with that mark, and guesses the token that came with that row.
"""

import torch
from torch import Tensor, nn

from outrider.tuning.training.tasks.eagle.layer import EagleLayer

ROPE_THETA = 1e9  # so high that most pairs of a head hardly turn, and match by content at any distance
_TURNING = 3 / 8  # the share of pairs that do turn
_QUIET = 0.2  # scales the random weights that would drown the circuits
_OLDER, _REMEMBERED = 0.7, 3  # in a mark: the weight of a token beside the next one, and how many tokens count
_SELF_SCORE, _MATCH_SCORE = 12.0, 9.0  # in attention: of a row's own token, and of one matching token
_TOKEN_GAIN, _COPY_GAIN = 2.0, 1.5
_RIDGE = 0.03


@torch.no_grad()
def init_induction_heads(fc: nn.Linear, layer: EagleLayer, texts: list[tuple[Tensor, Tensor]]) -> Tensor:
    """`texts` are whitened states, each with the next token's code. Returns the map from an output to a code."""
    width, dim, half = fc.out_features, layer.dim, layer.dim // 2
    count = min(layer.heads // 3, width // (2 * dim))  # of induction heads
    still = torch.arange(dim)[torch.arange(dim) % half >= int(half * _TURNING)]
    copied, marked = slice(count * dim), slice(width - count * len(still), width)
    token, state = torch.eye(2 * width).chunk(2)  # rows that read the two halves of attention's input
    queries, keys, values = layer.qkv.weight.mul_(_QUIET).unflatten(0, (3, layer.heads, dim))
    outputs = layer.o.weight.mul_(_TOKEN_GAIN).T.unflatten(0, (layer.heads, dim))
    layer.down.weight.mul_(_QUIET)
    fc.weight.mul_(2)[copied] *= _QUIET
    outputs[:count] = outputs[:, :, copied] = outputs[:, :, marked] = 0

    for head in range(count, layer.heads):
        own = token.roll(-head * dim, 0)[:dim]
        queries[head] += own * (gain := (_SELF_SCORE / dim**0.5) ** 0.5)
        keys[head] += own * gain
        values[head] += own
    if not count:
        return torch.zeros(width, width)

    fc.weight[marked] = _mark_reader(texts, marked)
    marks, next_marks = state[marked], token[marked] + _OLDER * state[marked].roll(1, 0)
    gain = (_MATCH_SCORE * dim**0.5 / len(still)) ** 0.5
    for head, (mark, next_mark) in enumerate(zip(marks.chunk(count), next_marks.chunk(count), strict=True)):
        queries[head, still] += gain * next_mark
        keys[head, still] += gain * mark
        values[head] += token[head * dim :][:dim]
        outputs[head] += _COPY_GAIN * token[head * dim :][:dim, :width]
        values[count + head, : len(still)] = next_mark - mark  # so that the output holds the next level's mark
        outputs[count + head, : len(still)] += mark[:, width:]
    return (torch.arange(width) < copied.stop).float().diag()


def _mark_reader(texts: list[tuple[Tensor, Tensor]], marked: slice) -> Tensor:
    """The matrix that best takes a row's states to its mark. The token at a row is the code of the row before."""
    inputs, marks = [], []
    for states, codes in texts:
        older = [_OLDER**back * codes[:, marked].roll((back + 1, back), (0, 1)) for back in range(_REMEMBERED)]
        inputs.append(states[_REMEMBERED:])
        marks.append(torch.stack(older).sum(0)[_REMEMBERED:])
    rows = torch.cat(inputs).float()
    damped = rows.T @ rows + _RIDGE * max(1, len(rows)) * torch.eye(rows.shape[1])
    return torch.linalg.solve(damped, rows.T @ torch.cat(marks).float()).T
