"""The operations in which an architecture is written, once, for every back end.

Kernels trust every index, so a faulty caller must be stopped before them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from torch import Tensor

from outrider.platform.checkpoints.fp8 import dequantize_fp8
from outrider.platform.core.segments import Segment


class Buffer(IntEnum):
    """A matrix with a row for each token of the pass."""

    HIDDEN = 0
    NORMED = 1
    QKV = 2
    ATTENDED = 3
    GATE_UP = 4
    ACTIVATED = 5
    LOGITS = 6


@dataclass(frozen=True)
class RMSNorm:
    """NORMED = the RMS norm of HIDDEN."""

    weight: Tensor


@dataclass(frozen=True)
class Linear:
    """Fills the first `outputs` columns of `target`. That is all of them, except in one rank's share of LOGITS."""

    input: Buffer
    output: Buffer
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    accumulate: bool = False  # under tensor parallelism only rank 0 adds to HIDDEN, and the others overwrite it
    # With a float8_e4m3fn weight: float32 [outputs, groups]. Each multiplies `inputs // groups` consecutive weights of
    # its row: the whole row, or 128 of them, or a divisor of 128 where a row or a shard ends inside a block.
    scales: Tensor | None = None

    def dequantized(self) -> "Linear":
        """With the float32 weights that an FP8 one stands for."""
        return replace(self, weight=dequantize_fp8(self.weight, self.scales), scales=None)


@dataclass(frozen=True)
class Collective:
    """Combines a buffer with those of the other ranks, in place: it sums HIDDEN, and completes each row of LOGITS.

    `run` takes the buffer's rows at their full width, and may be captured in a CUDA graph once it has run outside one.
    Every rank is given the same passes, and must make the same calls with the same shapes, warm-ups included.
    """

    buffer: Buffer
    run: Callable[[Tensor], None]


@dataclass(frozen=True)
class RopeAndCache:
    """Norms each head of QKV if there are gains, rotates queries and keys, and writes keys and values to the cache."""

    layer: int
    q_norm_weight: Tensor | None = None
    k_norm_weight: Tensor | None = None


@dataclass(frozen=True)
class Attention:
    """ATTENDED = attention of QKV's queries over the cache."""

    layer: int
    sliding_window: int | None = None


@dataclass(frozen=True)
class SiluAndMul:
    """ACTIVATED = silu(the first half of GATE_UP) * the second."""


@dataclass(frozen=True)
class CaptureHidden:
    """Copies HIDDEN out, if the pass asks for this layer's input. One past the last layer is that layer's output."""

    layer: int


@dataclass(frozen=True)
class SelectRows:
    """Drops the rows that nobody wants from HIDDEN and ATTENDED, if still there. The cache is complete by then."""

    unless_captured: int | None = None  # a later Tap, which needs every row


Op = RMSNorm | Linear | Collective | RopeAndCache | Attention | SiluAndMul | CaptureHidden | SelectRows


def runs_without(sublayers: Collection[int], kinds: Iterable[type]) -> Iterator[bool]:
    """For each of a decoder's operations, whether it still runs. A sublayer starts at its norm."""
    sublayer = -1
    for kind in kinds:
        sublayer += kind is RMSNorm
        yield kind in (CaptureHidden, SelectRows) or sublayer not in sublayers


@dataclass(frozen=True)
class Program:
    """A model, or a stage of one. The `layer` of an operation counts from `layers.start`."""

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
    output: Buffer  # where `OutputSpec.hidden` is read: NORMED after the last stage, HIDDEN after any other
    ops: Iterator[Op]  # reads each weight as it goes, so a back end that repacks them never holds two copies
    paired: bool = False  # whether `Segment.inputs` are twice as wide, and NORMED starts as their second half

    @property
    def capturable_layers(self) -> range:
        """What `OutputSpec.taps` may name."""
        return range(self.layers.start, self.layers.stop + 1)


def check_segment(segment: Segment, program: Program, capacity: int) -> None:
    rows, want, (mask_rows, masked) = len(segment), segment.output_spec, segment.tail_mask.shape
    if not (
        0 < rows == len(segment.positions) == mask_rows <= masked <= len(segment.key_slots)
        and segment.key_slots.view(np.uint32).max() < capacity
        and all(before < row < rows for before, row in zip([-1, *want.rows], want.rows, strict=False))
        and len(want.sampling) in (0, len(want.rows))
        and rows == len(segment.tokens if segment.input_hidden_states is None else segment.input_hidden_states)
        and all(layer in program.capturable_layers for layer in want.aux_hidden_layers)
        and (program.output is not Buffer.HIDDEN or not (want.sampling or want.logits))
    ):
        raise ValueError("A segment's rows, slots, mask and wants do not fit each other, or this model.")
