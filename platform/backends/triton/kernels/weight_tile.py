"""Reads a tile of a `PackedWeight` inside a kernel, and dequantises it in registers."""

from typing import Any

import triton
import triton.language as tl

from outrider.platform.backends.triton.kernels.packed_weight import PackedWeight

_WHOLE_ROW = 1 << 30  # a group size that makes one group of any row, so that its width is not compiled in


def weight_arguments(weight: PackedWeight) -> dict[str, Any]:
    """The keyword arguments of a kernel that passes them on to `load_weight_tile`."""
    names = ("values", "high_bits", "zero_points", "scales", "sub_scales", "minimums", "sub_minimums", "inputs")
    group = sub_group = _WHOLE_ROW if weight.group >= weight.inputs and weight.sub_scales is None else weight.group
    if weight.sub_scales is not None:
        sub_group = weight.inputs // weight.sub_scales.shape[1]
    return {name: getattr(weight, name) for name in names} | {
        "width": weight.values.shape[1],
        "BITS": weight.bits,
        "OFFSET": weight.offset,
        "TABLE": sum(value + 128 << 8 * code for code, value in enumerate(weight.table)),
        "GROUP": group,
        "SUB_GROUP": sub_group,
    }


@triton.jit
def load_weight_tile(
    row, live, step, values, high_bits, zero_points, scales, sub_scales, minimums, sub_minimums, inputs, width,
    BITS: tl.constexpr, OFFSET: tl.constexpr, TABLE: tl.constexpr, GROUP: tl.constexpr, SUB_GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
):  # fmt: skip
    """The `INPUTS` columns from `step * INPUTS` on of each `row`, which is a column of int64. The rest are zeros."""
    tile = _load_columns(values, row, live, step, width, INPUTS // 2 if BITS > 0 and BITS < 8 else INPUTS)
    if scales is not None:
        SPAN: tl.constexpr = min(SUB_GROUP & -SUB_GROUP, INPUTS)  # the columns of a tile that share every factor
        first = step * INPUTS + tl.arange(0, INPUTS // SPAN)[None, :] * SPAN
        spans = (row, live & (first < inputs), first, inputs)
        if BITS == 0:  # FP8, a type that sm_80 lacks. Moved into a float16, the bits are 256 times too small
            tile = ((tile.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:
            if BITS < 8:
                tile = _split_bits(tile, 4)
            if high_bits is not None:
                high = _load_columns(high_bits, row, live, step, width // 4 * (BITS - 4), INPUTS // 8 * (BITS - 4))
                high = _split_bits(_split_bits(high, 4), 2)
                if BITS == 5:
                    high = _split_bits(high, 1)
                tile |= high << 4
            tile = tile.to(tl.int32)
            if TABLE != 0:
                tile = _look_up(tile, TABLE)
            # By way of the mantissa of 2**23, since a GPU converts integers far more slowly than it adds.
            tile = (tile + 0x4B000000).to(tl.float32, bitcast=True)
            if zero_points is None:
                tile -= 2.0**23 + (128 if TABLE != 0 else OFFSET)
            else:
                tile -= _by_column(2.0**23 + _load_factors(zero_points, spans, GROUP), INPUTS)
        scale = _load_factors(scales, spans, GROUP)
        if sub_scales is not None:
            scale *= _load_factors(sub_scales, spans, SUB_GROUP)
        tile *= _by_column(scale, INPUTS)
        if minimums is not None:
            minimum = _load_factors(minimums, spans, GROUP)
            if sub_minimums is not None:
                minimum *= _load_factors(sub_minimums, spans, SUB_GROUP)
            tile -= _by_column(minimum, INPUTS)
    return tile


@triton.jit
def _load_columns(matrix, row, live, step, width, COLUMNS: tl.constexpr):
    column = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.load(matrix + row * width + column, live & (column < width), 0)


@triton.jit
def _split_bits(packed, BITS: tl.constexpr):
    """Twice as many values, of `BITS` bits each."""
    return tl.interleave(packed & (2**BITS - 1), packed >> BITS)


@triton.jit
def _look_up(codes, TABLE: tl.constexpr):
    """Byte `code` of a constant of 16 bytes. Shifts take fewer cycles than a gather from memory."""
    low, high = tl.full([1, 1], TABLE % 2**64, tl.uint64), tl.full([1, 1], TABLE // 2**64, tl.uint64)
    return (tl.where(codes < 8, low, high) >> ((codes & 7) * 8).to(tl.uint64)).to(tl.int32) & 255


@triton.jit
def _load_factors(factors, spans, GROUP: tl.constexpr):
    row, inside, first, inputs = spans
    return tl.load(factors + row * tl.cdiv(inputs, GROUP) + first // GROUP, inside, 0).to(tl.float32)


@triton.jit
def _by_column(factors, INPUTS: tl.constexpr):
    """Repeats each span's factor for the span's columns."""
    ROWS: tl.constexpr = factors.shape[0]
    SPANS: tl.constexpr = factors.shape[1]
    if SPANS > 1:
        factors = tl.broadcast_to(factors[:, :, None], [ROWS, SPANS, INPUTS // SPANS]).reshape([ROWS, INPUTS])
    return factors
