"""The operations in which an architecture is written once, and which the torch, C and Triton back ends all run.

Each operation names the buffers that it reads and writes. A `Program` is a list of them, with the model's sizes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np
from torch import Tensor

from outrider.platform.checkpoints.fp8 import dequantize_fp8
from outrider.platform.core.segments import Segment


class Buffer(IntEnum):
    """A matrix of activations, with a row for each token of the forward pass. HIDDEN is the residual stream."""

    HIDDEN = 0
    NORMED = 1
    QKV = 2
    ATTENDED = 3
    GATE_UP = 4
    ACTIVATED = 5
    LOGITS = 6


@dataclass(frozen=True)
class Op:
    """One operation. `sublayer` is 2n in layer n's attention and 2n + 1 in its MLP, and None if it is never skipped."""

    sublayer: int | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class RMSNorm(Op):
    """output = the RMS norm of each row of input, times `weight`."""

    input: Buffer
    output: Buffer
    weight: Tensor


@dataclass(frozen=True)
class Linear(Op):
    """output = input @ weight.T + bias. A tensor-parallel rank's share of LOGITS fills only the first columns."""

    input: Buffer
    output: Buffer
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    accumulate: bool = False  # whether the result is added to `output`
    # With a float8_e4m3fn weight: float32 [outputs, groups]. Each scale multiplies `inputs // groups` consecutive
    # weights of its row: the whole row, or 128 of them, or a divisor of 128 where a row or a shard ends inside a block.
    scales: Tensor | None = None

    def dequantized(self) -> "Linear":
        """This operation with an FP8 weight widened to float32."""
        return replace(self, weight=dequantize_fp8(self.weight, self.scales), scales=None)


@dataclass(frozen=True)
class Collective(Op):
    """Combines a buffer with those of the other ranks, in place: an all-reduce of HIDDEN, or an all-gather of LOGITS.

    `run` takes the buffer's rows at their full width, and may be captured in a CUDA graph once it has run outside one.
    Every rank is given the same passes, and must make the same calls with the same shapes, warm-ups included.
    """

    buffer: Buffer
    run: Callable[[Tensor], None]


@dataclass(frozen=True)
class RopeAndCache(Op):
    """Rotates the queries and keys in `buffer` in place, and writes the keys and values to the KV cache.

    A row of the buffer holds queries, keys and values. With norm weights, query and key heads are normed first.
    """

    buffer: Buffer
    layer: int
    q_norm_weight: Tensor | None = None
    k_norm_weight: Tensor | None = None


@dataclass(frozen=True)
class Attention(Op):
    """output = the attention of the queries, which start each row of input, over the layer's KV cache."""

    input: Buffer
    output: Buffer
    layer: int
    sliding_window: int | None = None


@dataclass(frozen=True)
class SiluAndMul(Op):
    """output = silu(the first half of input) * the second half."""

    input: Buffer
    output: Buffer


@dataclass(frozen=True)
class CaptureHidden(Op):
    """Copies input out if the pass has `layer` in its `aux_hidden_layers`. The input must be as wide as HIDDEN."""

    input: Buffer
    layer: int  # whose input this is; one past the last layer stands for the last layer's output


@dataclass(frozen=True)
class SelectRows(Op):
    """Keeps only the pass's output rows in `buffers`, unless that is already done. The KV cache must be complete."""

    buffers: tuple[Buffer, ...]  # all those that later operations read
    unless_captured: int | None = None  # the layer of a later CaptureHidden, which needs every row


@dataclass(frozen=True)
class Program:
    """A model, or a pipeline stage of one, as operations. Their layers and sublayers count from `layers.start`."""

    layers: range
    num_heads: int
    num_kv_heads: int
    head_dim: int
    widths: dict[Buffer, int]
    rms_norm_eps: float
    inv_freq: Tensor  # of the rotary embedding
    rope_scale: float
    max_model_len: int
    embedding: Tensor | None  # only the first stage has one
    output: Buffer  # the source of `Readout.hidden_states`: NORMED in the last stage, and HIDDEN in any other
    ops: Iterator[Op]  # reads each weight as it goes, so a back end that repacks them never holds two copies
    paired: bool = False  # whether input hidden states are twice as wide, and their second half goes into NORMED

    @property
    def vocab_size(self) -> int:
        return self.widths[Buffer.LOGITS]

    @property
    def capturable_layers(self) -> range:
        """The layers that `OutputSpec.aux_hidden_layers` may name."""
        return range(self.layers.start, self.layers.stop + 1)

    def check_segment(self, segment: Segment, num_kv_slots: int) -> None:
        """Raises ValueError for a faulty segment. Kernels trust every index, so this check must come before them."""
        rows, spec, (mask_rows, masked) = len(segment), segment.output_spec, segment.tail_mask.shape
        if not (
            0 < rows == len(segment.positions) == mask_rows <= masked <= len(segment.key_slots)
            and segment.key_slots.view(np.uint32).max() < num_kv_slots
            and all(before < row < rows for before, row in zip([-1, *spec.rows], spec.rows, strict=False))
            and len(spec.sampling) in (0, len(spec.rows))
            and rows == len(segment.tokens if segment.input_hidden_states is None else segment.input_hidden_states)
            and all(layer in self.capturable_layers for layer in spec.aux_hidden_layers)
            and (self.output is not Buffer.HIDDEN or not (spec.sampling or spec.logits))
        ):
            raise ValueError("A segment's rows, slots, mask and output spec do not fit each other, or this model.")
        if segment.input_hidden_states is None and self.embedding is None:
            raise ValueError("A stage after the first takes hidden rows, not tokens.")
