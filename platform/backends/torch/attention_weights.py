"""Attention weights, which no kernel keeps. They are computed again from a layer's queries and cached keys."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import Int32Array, Readout, Segment
from outrider.platform.models.ops import Attention, Program


class AttentionWeights:
    """Collects one forward pass's mean attention weights, for the segments whose `OutputSpec` asks for them."""

    def __init__(self, segments: Sequence[Segment], program: Program) -> None:
        self._segments, self._program, self.num_rows = segments, program, sum(map(len, segments))
        self._means: dict[int, Tensor] = {}
        self._depth = max(segment.output_spec.attention_layers for segment in segments)
        if self._depth > len(program.layers):
            raise InputError(
                f"The method needs the attention weights of the last {self._depth} layers, and the last stage has "
                f"{len(program.layers)}. Use fewer stages, or fewer attention_layers."
            )

    def covers(self, op: Attention) -> bool:
        return len(self._program.layers) - op.layer <= self._depth

    def add(self, op: Attention, qkv: Tensor, keys_in: Callable[[Int32Array], Tensor]) -> None:
        """Adds one layer. `qkv` is the op's input, and `keys_in` gives the keys in some slots: [slots, heads, dim]."""
        program = self._program
        heads = qkv.unflatten(1, (-1, program.head_dim))[:, : program.num_heads].split(list(map(len, self._segments)))
        for index, (segment, queries) in enumerate(zip(self._segments, heads, strict=True)):
            if len(program.layers) - op.layer <= segment.output_spec.attention_layers:
                visible = torch.as_tensor(segment.full_mask(op.sliding_window), device=qkv.device)
                mean = _mean_over_heads(queries.float(), keys_in(segment.key_slots).float(), visible)
                self._means[index] = mean / segment.output_spec.attention_layers + self._means.get(index, 0)

    def attach(self, readouts: list[Readout]) -> list[Readout]:
        for index, mean in self._means.items():
            readouts[index].attention_weights = mean
        return readouts


def _mean_over_heads(queries: Tensor, keys: Tensor, visible: Tensor) -> Tensor:
    """Takes one head at a time, so that it needs no more memory than its result."""
    _, heads, size = queries.shape
    total, group = queries.new_zeros(visible.shape), heads // keys.shape[1]
    for head in range(heads):
        scores = queries[:, head] @ keys[:, head // group].T / math.sqrt(size)
        total += scores.masked_fill(~visible, -math.inf).softmax(-1)
    return total / heads
