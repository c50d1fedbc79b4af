"""The SiLU-gated activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

_BLOCK = 1024


def swiglu(gate_up: Tensor, out: Tensor) -> None:
    """out = silu(the first half of each row) * the second. Both are contiguous."""
    rows, width = out.shape
    _swiglu[(rows, triton.cdiv(width, _BLOCK))](gate_up, out, width, _BLOCK, enable_fp_fusion=True)


def swiglu_reference(gate_up: Tensor, out: Tensor) -> None:
    gate, up = gate_up.chunk(2, -1)
    torch.mul(functional.silu(gate), up, out=out)


@triton.jit
def _swiglu(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, inside, 0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)
