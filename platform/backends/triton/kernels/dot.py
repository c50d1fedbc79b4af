"""The product of two tiles."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a, b, total):
    """total + a @ b, summed in float32. On a GPU, 16-bit operands go to the tensor cores as they are."""
    if _INTERPRETED:  # which has no arithmetic for bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
