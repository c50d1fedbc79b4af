"""Moves a program's operations to the device, with their matrices packed for the kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from outrider.platform.backends.quantization import linear_quantization
from outrider.platform.backends.torch.model import constants_to_device
from outrider.platform.backends.triton.kernels.packed_weight import PackedWeight
from outrider.platform.backends.triton.kernels.routing import Routing
from outrider.platform.models import ops
from outrider.platform.models.lora import padded_rank
from outrider.platform.models.ops import Buffer
from outrider.platform.models.program import Embedding
from outrider.platform.weights.base import MixedWeight, Weight, dequantize, select_rows
from outrider.platform.weights.ggml import GgmlWeight
from outrider.platform.weights.grouped import GroupQuantizedWeight

PackedParts = tuple[PackedWeight, ...]  # one matrix, cut along its outputs wherever its format changes


@dataclass(frozen=True)
class PackedLinear(ops.Op):
    """A `Linear` whose weight is packed for the matmul kernel."""

    input: Buffer
    output: Buffer
    parts: PackedParts
    accumulate: bool
    scale: float


@dataclass(frozen=True)
class PackedExperts(ops.Op):
    """An `Experts` operation whose matrices are stacked for the grouped product."""

    input: Buffer
    output: Buffer
    router_logits: Buffer
    gate_up: PackedParts
    down: PackedParts
    top_k: int
    routing: Routing
    activation: ops.Activation
    accumulate: bool


@dataclass(frozen=True)
class PackedLoraUpdate(ops.Op):
    """A `LoraUpdate` as two grouped products, with one matrix for each adapter. Zeros pad the smaller ranks."""

    input: Buffer
    output: Buffer
    down: PackedWeight  # for each adapter, its down factors stacked along the rank
    up: PackedWeight  # for each adapter, its scaled up factors as the blocks of a block-diagonal matrix


@dataclass(frozen=True)
class PackedEmbedding:
    """An `Embedding` on the device."""

    table: PackedWeight
    scale: float


class OpPacker:
    """Packs the operations of one model. `widened` collects the quantised formats that could not stay packed."""

    def __init__(self, device: str, dtype: torch.dtype, quantization: str | None) -> None:
        self._device, self._dtype, self._quantization = device, dtype, quantization
        self.widened: set[str] = set()

    def pack(self, op: ops.Op) -> ops.Op:
        return replace(self._packed(op), sublayer=op.sublayer)

    def _packed(self, op: ops.Op) -> ops.Op:
        match op:
            case ops.Linear(input, output, weight, bias, accumulate):
                quantization = linear_quantization(op, self._quantization)
                parts = self._parts([weight], None if bias is None else bias[None], quantization)
                return PackedLinear(input, output, parts, accumulate, op.scale)
            case ops.Experts(input, output, router_logits, gate_up, down, top_k):
                scales = None if op.expert_scales is None else op.expert_scales.to(self._device, torch.float32)
                return PackedExperts(
                    input,
                    output,
                    router_logits,
                    self._parts(gate_up, op.gate_up_bias, self._quantization),
                    self._parts(down, op.down_bias, self._quantization),
                    top_k,
                    Routing(op.renormalize, op.scale, scales),
                    op.activation,
                    op.accumulate,
                )
            case ops.LoraUpdate(input, output, factors):
                [downs], [ups] = (self._parts(list(stack), None, None) for stack in _padded_factors(factors))
                return PackedLoraUpdate(input, output, downs, ups)
            case ops.RopeAndCache(rope=ops.Rope(inv_freq, scale)):
                op = replace(op, rope=ops.Rope(inv_freq.to(self._device, torch.float32), scale))
        return constants_to_device(op, self._device)

    def pack_embedding(self, embedding: Embedding | None, head: PackedWeight | None = None) -> PackedEmbedding | None:
        """Packs an embedding table. If `head` equals the table, as a tied LM head does, the two share their memory."""
        if embedding is None:
            return None
        weight = embedding.table
        is_reordered = isinstance(weight, GroupQuantizedWeight) and weight.input_order is not None
        table = self._matrix(self._widen(weight) if is_reordered else weight, None, None)
        return PackedEmbedding(head if head and head.equals(table) else table, embedding.scale)

    def _parts(self, matrices: Sequence[Weight], biases: Tensor | None, quantization: str | None) -> PackedParts:
        """Stacks matrices of one shape, after cutting all of them wherever one changes its format."""
        ends = sorted(
            {end for own in matrices for end in accumulate(part.shape[0] for part in _single_format_parts(own))}
        )
        parts = []
        for start, stop in pairwise([0, *ends]):
            pieces = _with_explicit_zero_points([_rows_of_one_part(matrix, start, stop) for matrix in matrices])
            each = list(zip(pieces, [None] * len(pieces) if biases is None else biases[:, start:stop], strict=True))
            packed = [self._matrix(piece, bias, quantization) for piece, bias in each]
            if len({matrix.layout for matrix in packed}) > 1:
                packed = [self._matrix(self._widen(piece), bias, None) for piece, bias in each]
            parts.append(PackedWeight.stack(packed))
        return tuple(parts)

    def _matrix(self, weight: Weight, bias: Tensor | None, quantization: str | None) -> PackedWeight:
        packed = PackedWeight.pack(weight, self._device, self._dtype, bias=bias, quantization=quantization)
        if packed.kind == "dense":
            self._note_widened(weight)
        return packed

    def _widen(self, weight: Weight) -> Tensor:
        self._note_widened(weight)
        return dequantize(weight)

    def _note_widened(self, weight: Weight) -> None:
        if not torch.is_tensor(weight):
            self.widened.add(weight.ggml_type if isinstance(weight, GgmlWeight) else "quantised")


def matrices_of(op: ops.Op) -> PackedParts:
    """The model's own packed weights in an operation, without those of LoRA adapters."""
    if isinstance(op, PackedExperts):
        return *op.gate_up, *op.down
    return op.parts if isinstance(op, PackedLinear) else ()


def bytes_read(op: ops.Op) -> int:
    """The bytes of matrices that the operation reads for one row."""
    chosen = op.top_k if isinstance(op, PackedExperts) else 1
    return sum(chosen * part.nbytes // part.num_matrices for part in matrices_of(op))


def _single_format_parts(weight: Weight) -> Iterator[Weight]:
    """The parts of a weight that each have one format, in the order of their rows."""
    if isinstance(weight, MixedWeight):
        for part in weight.parts:
            yield from _single_format_parts(part)
    else:
        yield weight


def _rows_of_one_part(weight: Weight, start: int, stop: int) -> Weight:
    """The weight's rows from `start` to `stop`, which must all have one format."""
    for part in _single_format_parts(weight):
        if start < (rows := part.shape[0]):
            break
        start, stop = start - rows, stop - rows
    return part if stop - start == rows else select_rows(part, range(start, stop))


def _with_explicit_zero_points(matrices: list[Weight]) -> list[Weight]:
    """Gives symmetric matrices explicit zero points if any other matrix has them, so that all can be stacked."""
    grouped = [matrix for matrix in matrices if isinstance(matrix, GroupQuantizedWeight)]
    if len(grouped) < len(matrices) or all(matrix.zero_points is None for matrix in grouped):
        return matrices
    return [
        replace(own, zero_points=torch.full(own.scales.shape, 1 << own.bits - 1, dtype=torch.int16))
        if own.zero_points is None
        else own
        for own in grouped
    ]


def _padded_factors(adapters: Sequence[Sequence[ops.LoraFactors]]) -> tuple[Tensor, Tensor]:
    """The down factors [adapters, rank, inputs] and the up factors [adapters, outputs, rank] of `PackedLoraUpdate`."""
    every = [factors for adapter in adapters for factors in adapter]
    rank = padded_rank(max(sum(len(factors.down) for factors in adapter) for adapter in adapters))
    downs = torch.zeros(len(adapters), rank, every[0].down.shape[1])
    ups = torch.zeros(len(adapters), max(factors.start + len(factors.up) for factors in every), rank)
    for index, adapter in enumerate(adapters):
        first = 0
        for start, down, up, scale in adapter:
            own, first = slice(first, first + len(down)), first + len(down)
            downs[index, own], ups[index, start : start + len(up), own] = down, up.float() * scale
    return downs, ups
