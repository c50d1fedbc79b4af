"""Weight quantisation to int8, int5 or int4, with one bfloat16 scale for each group of inputs."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from outrider.platform.models.ops import Buffer, Linear

GROUP_SIZE = 32
BITS = {"int8": 8, "int5": 5, "int4": 4}


def lm_head_quantization(kind: str) -> str:
    """Under int5 the LM head has 8 bits, since its errors reach the logits directly."""
    return "int8" if kind == "int5" else kind


def linear_quantization(op: Linear, kind: str | None) -> str | None:
    """The format of this operation's matrix in a model of the format `kind`, or None if it is never rounded."""
    if not (kind and op.quantizable):
        return None
    return lm_head_quantization(kind) if op.output == Buffer.LOGITS else kind


def quantize(weight: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Returns integers [outputs, groups, GROUP_SIZE] and scales [outputs, groups]. Zeros pad the last group."""
    groups = pad(weight.float(), (0, -weight.shape[1] % GROUP_SIZE)).view(len(weight), -1, GROUP_SIZE)
    low, high = groups.amin(-1), groups.amax(-1)
    peak = torch.where(high > -low, high, low)
    most = (1 << BITS[kind] - 1) - 1
    least = -most if kind == "int8" else -most - 1
    scales = (peak / least).bfloat16()  # a signed scale sends the peak to the longer side of the range
    integers = (groups / scales.float().masked_fill(scales == 0, 1)[..., None]).round_().clamp_(least, most)
    return integers.to(torch.int8), scales


def fake_quantize(weight: Tensor, kind: str) -> Tensor:
    """The weight after quantising and dequantising it."""
    integers, scales = quantize(weight, kind)
    return (integers * scales.float()[..., None]).flatten(1)[:, : weight.shape[1]]
