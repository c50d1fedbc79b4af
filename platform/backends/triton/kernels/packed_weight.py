"""`PackedWeight`, the one layout in which the kernels read a weight of any format."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.platform.backends.quantization import BITS, quantize
from outrider.platform.weights.base import Weight, dequantize, select_rows
from outrider.platform.weights.fp8 import Fp8Weight
from outrider.platform.weights.ggml import GgmlWeight
from outrider.platform.weights.ggml_blocks import UNPACKED_TYPES, IntegerWeight, unpack_blocks
from outrider.platform.weights.grouped import GroupQuantizedWeight

NUM_COUNTERS = 528  # the most tiles of outputs that a product with splits may have
_PACKED_AT_ONCE = 1 << 24  # weights. Packing takes about 10 bytes for each, which no memory plan counts
_BY_ROW = ("values", "high_bits", "zero_points", "scales", "sub_scales", "minimums", "sub_minimums")


@dataclass(frozen=True)
class PackedWeight:
    """One matrix, or several of one shape with their rows stacked. A quantised matrix holds its file's own numbers:

        weight = (decoded values - zero_points) * scales * sub_scales - minimums * sub_minimums

    A missing term is left out. Only one launch at a time may use a weight, because of its counters.
    """

    kind: str  # the name of the format: dense, fp8, or that of an integer format
    inputs: int
    counters: Tensor  # int32, zero between launches: counts the programs that have finished a tile
    # The activations' type if dense, and the bits of e4m3 as int8 if fp8. Otherwise uint8: a code of 8 bits, or the low
    # four bits of two codes, the first lowest.
    values: Tensor
    high_bits: Tensor | None = None  # uint8: the rest of each code of 5 or 6 bits, the first lowest
    bits: int = 0  # of an integer code, which stands for `table[code]`, or else for `code - offset`
    offset: int = 0
    table: tuple[int, ...] = ()
    group: int = 1  # how many inputs share a scale, a minimum and a zero point
    zero_points: Tensor | None = None
    scales: Tensor | None = None
    sub_scales: Tensor | None = None  # int8, several for each group
    minimums: Tensor | None = None
    sub_minimums: Tensor | None = None
    input_order: Tensor | None = None  # int64 [matrices, inputs]: the input that each column multiplies
    bias: Tensor | None = None
    num_matrices: int = 1

    @classmethod
    def pack(
        cls,
        weight: Weight,
        device: str,
        dtype: torch.dtype,
        *,
        bias: Tensor | None = None,
        quantization: str | None = None,
    ) -> "PackedWeight":
        """Packs a weight for activations of `dtype`. A format with no layout here is widened to that type.

        `quantization` is the type to which a plain or FP8 weight is rounded. Any other keeps its own values.
        """
        quantization = quantization if isinstance(weight, Tensor | Fp8Weight) else None
        outputs, inputs = weight.shape
        rows = outputs if torch.is_tensor(weight) and not quantization else max(_PACKED_AT_ONCE // inputs, 1)
        chunks = (select_rows(weight, range(start, min(start + rows, outputs))) for start in range(0, outputs, rows))
        packed = _joined([_pack_rows(chunk, device, dtype, quantization) for chunk in chunks])
        return replace(packed, bias=None if bias is None else bias.to(device, dtype).contiguous())

    @classmethod
    def of_integers(cls, kind: str, weight: IntegerWeight, inputs: int | None = None) -> "PackedWeight":
        """Packs a weight on the device that holds it. If `inputs` is given, any later columns are padding."""
        fields = weight._asdict()
        codes = fields.pop("codes")
        values = codes if weight.bits == 8 else _pack_bits(codes & 15, 4)
        high_bits = _pack_bits(codes >> 4, weight.bits - 4) if 4 < weight.bits < 8 else None
        group = codes.shape[1] // weight.scales.shape[1]
        return cls(kind, inputs or codes.shape[1], _counters(codes.device), values, high_bits, group=group, **fields)

    @classmethod
    def stack(cls, matrices: Sequence["PackedWeight"]) -> "PackedWeight":
        """Stacks matrices that have the same `layout`, for the grouped product."""
        first, input_order = matrices[0], None
        if any(matrix.input_order is not None for matrix in matrices):
            in_order = torch.arange(first.inputs, device=first.values.device)[None]
            input_order = torch.cat([in_order if own.input_order is None else own.input_order for own in matrices])
        return replace(_joined(matrices), input_order=input_order, num_matrices=len(matrices))

    @property
    def outputs(self) -> int:
        """The number of outputs of each matrix."""
        return len(self.values) // self.num_matrices

    @property
    def layout(self) -> Hashable:
        """The format and the shapes, which must be equal for two weights to be stacked."""
        return self.kind, self.inputs, *((name, own.dtype, own.shape) for name, own in self._by_row().items())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._by_row().values())

    def equals(self, other: "PackedWeight") -> bool:
        """Whether the two weights hold the same numbers. A weight with an `input_order` equals no other."""
        if self.layout != other.layout or self.input_order is not None or other.input_order is not None:
            return False
        return all(map(torch.equal, self._by_row().values(), other._by_row().values()))

    def rows_of(self, matrix: int) -> slice:
        return slice(matrix * self.outputs, (matrix + 1) * self.outputs)

    def dense(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """These rows, dequantised. Their columns stay in `input_order`."""
        values = self.values[rows]
        if self.scales is None:
            return values
        if self.kind == "fp8":
            values = values.view(torch.float8_e4m3fn)
        elif self.bits < 8:
            values = _unpack_bits(values, 4)
        if self.high_bits is not None:
            values = values | _unpack_bits(self.high_bits[rows], self.bits - 4) << 4
        values = _table_on(self.table, values.device)[values.int()] if self.table else values.float() - self.offset
        values = values[:, : self.scales.shape[1] * self.group]

        def by_input(factors: Tensor | None, missing: float) -> Tensor | float:
            if factors is None:
                return missing
            return factors[rows].float()[..., None].expand(-1, -1, values.shape[1] // factors.shape[1]).flatten(1)

        values = (values - by_input(self.zero_points, 0)) * (by_input(self.scales, 1) * by_input(self.sub_scales, 1))
        return (values - by_input(self.minimums, 0) * by_input(self.sub_minimums, 1))[:, : self.inputs]

    def _by_row(self) -> dict[str, Tensor]:
        return {name: tensor for name in _BY_ROW if (tensor := getattr(self, name)) is not None}


def _joined(parts: Sequence[PackedWeight]) -> PackedWeight:
    if len(parts) == 1:
        return parts[0]
    names = [name for name in (*_BY_ROW, "bias") if getattr(parts[0], name) is not None]
    tensors: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    return replace(parts[0], **tensors)


def _pack_rows(weight: Weight, device: str, dtype: torch.dtype, quantization: str | None) -> PackedWeight:
    inputs = weight.shape[1]

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device).contiguous()

    if quantization:
        integers, scales = quantize(moved(dequantize(weight)), quantization)
        offset = 1 << BITS[quantization] - 1
        codes = integers.flatten(1).view(torch.uint8) + offset
        return PackedWeight.of_integers(quantization, IntegerWeight(BITS[quantization], codes, scales, offset), inputs)
    match weight:
        case GgmlWeight(ggml_type, blocks) if ggml_type in UNPACKED_TYPES:
            return PackedWeight.of_integers(ggml_type, unpack_blocks(ggml_type, torch.tensor(blocks, device=device)))
        case GroupQuantizedWeight(bits, values, scales, zero_points, input_order):
            unpacked = IntegerWeight(bits, moved(values), moved(scales), 1 << bits - 1 if zero_points is None else 0)
            return replace(
                PackedWeight.of_integers(f"INT{bits}", unpacked),
                zero_points=None if zero_points is None else moved(zero_points),
                input_order=None if input_order is None else moved(input_order[None]),
            )
        case Fp8Weight(values, scales):
            values, group = moved(values.view(torch.int8)), inputs // scales.shape[1]
            return PackedWeight("fp8", inputs, _counters(device), values, group=group, scales=moved(scales))
    return PackedWeight("dense", inputs, _counters(device), dequantize(weight).to(device, dtype).contiguous())


def _counters(device: torch.device | str) -> Tensor:
    return torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=device)


def _pack_bits(values: Tensor, bits: int) -> Tensor:
    """Consecutive values of 1, 2 or 4 bits in each byte, the first lowest."""
    values = pad(values, (0, -values.shape[1] % (8 // bits)))
    while bits < 8:
        values, bits = values[:, ::2] | values[:, 1::2] << bits, 2 * bits
    return values


def _unpack_bits(packed: Tensor, bits: int) -> Tensor:
    return torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(1)


@cache
def _table_on(table: tuple[int, ...], device: torch.device) -> Tensor:
    """Cached, since a CUDA graph cannot hold a copy from the host."""
    return torch.tensor(table, dtype=torch.float32, device=device)
