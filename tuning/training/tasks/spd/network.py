"""The speculation module, in the form in which it is trained."""

from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.models.builder import decoder_program
from outrider.platform.models.embedding import NumpyEmbedding
from outrider.platform.models.ops import Linear, RMSNorm
from outrider.tuning.training.data import TrainingExample
from outrider.tuning.training.tasks.spd.initialization import init_induction_heads
from outrider.tuning.training.tasks.spd.layers import LevelProjections, SpdLayer, rotary_cos_sin
from outrider.tuning.training.tasks.spd.layout import SpdRows
from outrider.tuning.training.tasks.spd.options import SpdTrainingOptions
from outrider.tuning.training.whitening import regression, whitener

_SAMPLED_TEXTS, _SAMPLED_TOKENS = 48, 8192
_LOGIT_SPREAD = 1.2  # before training


class SpdNetwork(nn.Module):
    """The module. Its LM head is the target's after a trained square map, so it can draft tokens that no text held."""

    final_gains: Tensor
    head: Tensor
    head_whitener: Tensor

    def __init__(
        self, options: SpdTrainingOptions, target: Checkpoint, examples: Iterable[TrainingExample], ranked: Tensor
    ) -> None:
        """The whitening is estimated from `examples`, and from the token ids in `ranked`, commonest first."""
        super().__init__()
        self.layout, depth = options.layout(target), target.config.num_hidden_layers
        self._target = decoder_program(target, range(depth - 1, depth))
        ops = list(self._target.ops)
        self.register_buffer("final_gains", [op for op in ops if isinstance(op, RMSNorm)][-1].weight.float(), False)
        self.register_buffer(
            "head", [op for op in ops if isinstance(op, Linear)][-1].dequantized().weight.float(), False
        )

        common = ranked[:_SAMPLED_TOKENS]
        embeddings = torch.from_numpy(NumpyEmbedding.of(target)[common.tolist()]).float()
        replies = [_reply_states(example, self.layout.anchors) for example in islice(examples, _SAMPLED_TEXTS)]
        self.levels = LevelProjections(
            [whitener(embeddings, 1), *(whitener(rows, 2) for rows in torch.cat(replies, 1)[1:])]
        )
        last = options.layers - 1
        self.layers = nn.ModuleList(SpdLayer(self._target, options.every_mlp or i == last) for i in range(last + 1))

        codes, to_white = embeddings @ self.levels.whiteners[0], whitener(self.head[common], 1)
        to_code = init_induction_heads(self.levels, list(self.layers), self._target, codes)  # type: ignore[arg-type]
        self.to_head = nn.Parameter(regression(codes, self.head[common] @ to_white).T @ to_code)
        self.register_buffer("head_whitener", to_white * _LOGIT_SPREAD / self.final_gains.norm())

    def forward(self, example: TrainingExample, fill: int, gap: int = 0) -> Tensor:
        """For each token of the reply, the state from which `head` predicts it.

        `gap` moves all but the end of the prompt that much further into the past.
        """
        text, states = example.text, [example.features.aux_hidden_states[anchor] for anchor in self.layout.anchors]
        starts = self.layout.starts(fill, text.prompt_length - 1, len(self.layers))
        rows = SpdRows.spanning(starts, len(text.tokens) - 1, self.head.device)
        cos_sin = rotary_cos_sin(self._target, rows.positions + gap * (rows.positions >= text.prompt_length * 7 // 8))
        hidden = self.levels(states, starts)
        for layer in self.layers:
            queries = rows.last(len(text.reply)) if layer is self.layers[-1] else rows
            hidden = layer(hidden, cos_sin, self.layout.mask(queries, rows, fill))
        normed = functional.rms_norm(hidden, hidden.shape[1:], self.final_gains, self._target.rms_norm_eps)
        return normed @ self.to_head.T @ self.head_whitener.T

    def exported(self, ids: Tensor) -> dict[str, Tensor]:
        """The checkpoint's tensors, with a head that drafts among `ids`."""
        tensors = self.levels.exported() | self.layers.state_dict(prefix="spec_layers.")
        return tensors | {"lm_head.weight": self.head[ids] @ (self.head_whitener @ self.to_head)}


def _reply_states(example: TrainingExample, anchors: tuple[int, ...]) -> Tensor:
    """A prompt's first tokens are attention sinks, whose states would swamp any statistic."""
    return torch.stack(
        [example.features.aux_hidden_states[anchor][example.text.prompt_length - 1 :] for anchor in anchors]
    ).cpu()
