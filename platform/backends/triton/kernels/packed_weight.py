"""The formats in which the matrix product reads its weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.platform.backends.quantization import GROUP_SIZE, quantize
from outrider.platform.checkpoints.fp8 import MAX_SCALE_GROUP

STRIP = 64  # outputs that share a completion counter
_QUANTIZED_AT_ONCE = 1 << 24  # weights. Quantising takes about 10 bytes for each, which no memory plan counts


@dataclass(frozen=True)
class PackedWeight:
    """A weight in the matmul kernel's layout. Only one launch at a time may use it, because of its counters.

    | kind  | values, a row for each output                         | scales [outputs, groups] |
    | dense | the activations' type                                 | none                     |
    | int8  | int8                                                  | bfloat16                 |
    | int4  | uint8: two inputs, each plus 8, the first in low bits | bfloat16                 |
    | fp8   | int8: the bits of e4m3                                | float32                  |
    """

    kind: str
    values: Tensor
    scales: Tensor | None
    bias: Tensor | None
    inputs: int
    group: int  # how many inputs share a scale, unless a row has only one
    counters: Tensor  # int32, zero between launches: counts the programs that have finished a strip of outputs

    @classmethod
    def pack(
        cls,
        weight: Tensor,
        device: str,
        dtype: torch.dtype,
        *,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
        quantization: str | None = None,
    ) -> "PackedWeight":
        """Packs a weight [outputs, inputs] for activations of `dtype`. `quantization` is int8 or int4.

        An e4m3 weight comes with `scales`, as `ops.Linear` holds them.
        """
        (outputs, inputs), weight = weight.shape, weight.to(device)
        bias = None if bias is None else bias.to(device, dtype)
        counters = torch.zeros(-(-outputs // STRIP), dtype=torch.int32, device=device)
        if scales is not None:
            scales = scales.to(device, torch.float32).contiguous()
            group = inputs // scales.shape[1] if scales.shape[1] > 1 else MAX_SCALE_GROUP
            if len(scales) != outputs or inputs % scales.shape[1] or MAX_SCALE_GROUP % group:
                raise ValueError(f"Scales of {list(scales.shape)} do not suit an FP8 weight of {[outputs, inputs]}.")
            packed = cls("fp8", weight.contiguous().view(torch.int8), scales, bias, inputs, group, counters)
            if not quantization:
                return packed
        elif not quantization:
            return cls("dense", weight.to(dtype).contiguous(), None, bias, inputs, GROUP_SIZE, counters)
        rows = max(_QUANTIZED_AT_ONCE // inputs, 1)
        chunks = (slice(start, start + rows) for start in range(0, outputs, rows))
        parts = [_quantized(weight[own] if scales is None else packed.dense(own), quantization) for own in chunks]
        values, scales = map(torch.cat, zip(*parts, strict=True))
        return cls(quantization, values, scales, bias, inputs, GROUP_SIZE, counters)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def dense(self, outputs: slice = slice(None)) -> Tensor:
        """The dequantised weight, [outputs, inputs]."""
        values = self.values[outputs]
        if self.scales is None:
            return values
        if self.kind == "int4":
            values = torch.stack((values & 15, values >> 4), -1).flatten(1).float() - 8
        elif self.kind == "fp8":
            values = values.view(torch.float8_e4m3fn)
        groups = values.float().unflatten(1, (self.scales.shape[1], -1))
        return (groups * self.scales[outputs].float()[..., None]).flatten(1)[:, : self.inputs]


def _quantized(weight: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The values and scales of an int8 or int4 `PackedWeight`."""
    integers, scales = quantize(weight, kind)
    values = integers.flatten(1)
    if kind == "int4":
        nibbles = (values + 8).to(torch.uint8)
        values = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return values, scales
