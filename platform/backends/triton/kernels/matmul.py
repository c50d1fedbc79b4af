"""The matrix product for few rows, whose cost is that of reading the weight once.

The weight is the left operand, so it fills the tensor cores' long side, and 16 rows take the same steps as one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from outrider.platform.backends.triton.kernels.dot import dot
from outrider.platform.backends.triton.kernels.packed_weight import STRIP, PackedWeight

MAX_SKINNY_ROWS = 16  # with more rows than this, cuBLAS is faster for weights that are not quantised
_PROGRAMS = 264  # two for each of an H100's multiprocessors
_MAX_SPLITS, _MIN_STEPS = 8, 4


class _Tiles(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    splits: int = 1


def matmul(x: Tensor, weight: PackedWeight, out: Tensor, accumulate: bool = False, invariant: bool = False) -> None:
    """out = x @ weight.T + its bias, plus what `out` held if `accumulate`. `out` may be float32.

    It takes any number of rows. If `invariant`, a row's bits do not depend on how many there are.
    """
    rows, outputs = out.shape
    if weight.kind == "dense" and rows > MAX_SKINNY_ROWS and out.dtype == x.dtype and not invariant:
        cublas_linear(x, weight, out, accumulate)
        return
    tiles = _tiles(x, weight, invariant)
    parts = x.new_empty((tiles.splits, rows, outputs) if tiles.splits > 1 else 1, dtype=torch.float32)
    _matmul[(triton.cdiv(rows, tiles.rows), triton.cdiv(outputs, tiles.outputs), tiles.splits)](
        *(x, weight.values, weight.scales, weight.bias, out, parts, weight.counters),
        *(rows, outputs, weight.inputs, x.stride(0), weight.values.shape[1], out.stride(0)),
        groups=0 if weight.scales is None else weight.scales.shape[1],
        accumulate=int(accumulate),
        KIND=weight.kind,
        GROUP=weight.group,
        ROWS=tiles.rows,
        OUTPUTS=tiles.outputs,
        INPUTS=tiles.inputs,
        num_stages=4 if x.itemsize == 2 else 2,
        enable_fp_fusion=True,
    )


def matmul_reference(
    x: Tensor, weight: PackedWeight, out: Tensor, accumulate: bool = False, invariant: bool = False
) -> None:
    product = functional.linear(x, weight.dense().to(x.dtype), weight.bias)
    if accumulate:
        out += product
    else:
        out.copy_(product)


def cublas_linear(x: Tensor, weight: PackedWeight, out: Tensor, accumulate: bool) -> None:
    """cuBLAS is faster once arithmetic is the limit. The order of its sums depends on the number of rows."""
    if accumulate:
        out.addmm_(x, weight.values.T)
        if weight.bias is not None:
            out += weight.bias
    elif weight.bias is None:
        torch.mm(x, weight.values.T, out=out)
    else:
        torch.addmm(weight.bias, x, weight.values.T, out=out)


def _tiles(x: Tensor, weight: PackedWeight, invariant: bool) -> _Tiles:
    inputs = 256 // x.itemsize
    if invariant:  # narrow strips keep the GPU busy with no split
        return _Tiles(32, 32, inputs)
    tiles = _Tiles(MAX_SKINNY_ROWS, STRIP, inputs) if len(x) <= MAX_SKINNY_ROWS else _Tiles(64, STRIP, inputs // 2)
    if len(x) > tiles.rows:
        return tiles
    programs = _PROGRAMS if weight.kind == "dense" else 2 * _PROGRAMS  # small weights need more reads in flight
    splits = min(programs // len(weight.counters), triton.cdiv(weight.inputs, tiles.inputs) // _MIN_STEPS, _MAX_SPLITS)
    return tiles._replace(splits=max(splits, 1))


@triton.jit(do_not_specialize=["rows", "groups", "accumulate"])
def _matmul(
    x, values, scales, bias, out, parts, counters, rows, outputs, inputs, x_stride, width, out_stride,
    groups, accumulate,
    KIND: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    strip, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    output = (strip * OUTPUTS + tl.arange(0, OUTPUTS)).to(tl.int64)[:, None]
    steps = tl.cdiv(inputs, INPUTS)
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range(steps * split // splits, steps * (split + 1) // splits):
        column = step * INPUTS + tl.arange(0, INPUTS)[:, None]
        activations = tl.load(x + row * x_stride + column, (row < rows) & (column < inputs), 0)
        tile = _values(values + output * width, output < outputs, step, width, KIND, INPUTS)
        if scales is not None:
            tile = _scaled(tile, scales + output * groups, output < outputs, step, groups, GROUP)
        total = dot(tile.to(activations.dtype), activations, total)

    inside, last = (output < outputs) & (row < rows), True
    if splits > 1:  # the last program to finish a strip sums its parts, in their own order so that runs repeat
        cells = parts + row * outputs + output
        tl.store(cells + split * rows * outputs, total, inside)
        tl.debug_barrier()
        last = tl.atomic_add(counters + strip, 1, sem="acq_rel") == splits - 1
        if last:
            tl.store(counters + strip, 0)
            total = tl.zeros([OUTPUTS, ROWS], tl.float32)
            for part in range(splits):
                total += tl.load(cells + part * rows * outputs, inside, 0, cache_modifier=".cg")
    if last:
        if bias is not None:
            total += tl.load(bias + output, output < outputs, 0).to(tl.float32)
        if accumulate != 0:
            total += tl.load(out + row * out_stride + output, inside, 0).to(tl.float32)
        tl.store(out + row * out_stride + output, total, inside)


@triton.jit
def _values(starts, live, step, width, KIND: tl.constexpr, INPUTS: tl.constexpr):
    """A tile of the weight, before its scales."""
    STORED: tl.constexpr = INPUTS // 2 if KIND == "int4" else INPUTS
    column = step * STORED + tl.arange(0, STORED)[None, :]
    tile = tl.load(starts + column, live & (column < width), 0)
    if KIND == "int4":
        tile = _small_float(tl.interleave(tile & 15, tile >> 4).to(tl.int32), 8)
    elif KIND == "int8":
        tile = _small_float(tile.to(tl.int32) + 128, 128)
    elif KIND == "fp8":  # sm_80 has no such type. Moved into a float16, the bits are 256 times too small
        tile = ((tile.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return tile


@triton.jit
def _small_float(natural, less: tl.constexpr):
    """natural - less, by way of the mantissa of 2**23: a GPU converts integers far more slowly than it adds."""
    return (natural + 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + less)


@triton.jit
def _scaled(tile, starts, live, step, groups, GROUP: tl.constexpr):
    OUTPUTS: tl.constexpr = tile.shape[0]
    INPUTS: tl.constexpr = tile.shape[1]
    if GROUP >= INPUTS:  # the last scale, or the only one, runs to the end of the row
        tile *= tl.load(starts + tl.minimum(step * INPUTS // GROUP, groups - 1), live, 0).to(tl.float32)
    else:
        group = step * (INPUTS // GROUP) + tl.arange(0, INPUTS // GROUP)[None, :]
        scale = tl.load(starts + group, live & (group < groups), 0).to(tl.float32)
        tile *= tl.broadcast_to(scale[:, :, None], [OUTPUTS, INPUTS // GROUP, GROUP]).reshape([OUTPUTS, INPUTS])
    return tile
