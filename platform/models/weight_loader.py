"""Reads a checkpoint's projections into products: only a rank's part of each, and several side by side."""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.fp8 import dequantize_fp8
from outrider.platform.models.ops import Buffer, Linear


class AxisShard(NamedTuple):
    size: int  # in the file
    own: range


class WeightLoader:
    def __init__(self, checkpoint: Checkpoint, dry: bool) -> None:
        """If it is `dry` it only checks the files' headers, and gives empty tensors."""
        self._checkpoint, self._dry = checkpoint, dry

    def vector(self, key: str, size: int) -> Tensor:
        self._checkpoint.check(key, size)
        return torch.empty(0) if self._dry else self._checkpoint.read(key, size)

    def matrix(self, key: str, outputs: AxisShard, inputs: AxisShard) -> tuple[Tensor, Tensor | None]:
        """With its scales."""
        self._checkpoint.check(key, *(shape := (outputs.size, inputs.size)))
        return (torch.empty(0), None) if self._dry else self._checkpoint.read_slice(key, shape, outputs.own, inputs.own)

    def linear(self, source: Buffer, target: Buffer, parts: dict[str, AxisShard], inputs: AxisShard) -> Linear:
        """`parts` are the projections, by name, with their outputs."""
        read = [self.matrix(f"{name}.weight", outputs, inputs) for name, outputs in parts.items()]
        bias = None
        if f"{next(iter(parts))}.bias" in self._checkpoint.tensors:
            bias = _join(
                [self.vector(f"{name}.bias", size)[own.start : own.stop] for name, (size, own) in parts.items()]
            )
        scales = [own for _, own in read if own is not None]
        if len(scales) == len(read) and len({own.shape[1] for own in scales}) == 1:
            return Linear(source, target, _join([weight for weight, _ in read]), bias, scales=_join(scales))
        return Linear(source, target, _join([dequantize_fp8(*pair) for pair in read]), bias)


def _join(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
