"""The residual sum and the RMS norm, in one read of each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional


def norm(hidden: Tensor, weight: Tensor, epsilon: float, out: Tensor, residual: Tensor | None = None) -> None:
    """hidden += residual, if there is one; then out = the RMS norm of hidden. All are contiguous."""
    rows, width = hidden.shape
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _norm[(rows,)](hidden, residual, weight, out, float(epsilon), width, block, num_warps=warps, enable_fp_fusion=True)


def norm_reference(hidden: Tensor, weight: Tensor, epsilon: float, out: Tensor, residual: Tensor | None = None) -> None:
    if residual is not None:
        hidden += residual
    torch.mul(functional.rms_norm(hidden.float(), weight.shape, eps=epsilon).to(out.dtype), weight, out=out)


@triton.jit
def _norm(hidden, residual, weight, out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(hidden + cells, inside, 0).to(tl.float32)
    scale = tl.load(weight + columns, inside, 0).to(tl.float32)
    if residual is not None:
        total = (x + tl.load(residual + cells, inside, 0).to(tl.float32)).to(hidden.dtype.element_ty)
        tl.store(hidden + cells, total, inside)
        x = total.to(tl.float32)
    tl.store(out + cells, x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * scale, inside)
