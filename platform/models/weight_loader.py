"""Reads a checkpoint's weights into operations. Projections are fused, and a rank reads only its own shard."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from outrider.platform.checkpoints.fp8 import dequantize_fp8
from outrider.platform.models.architectures.base import head_dim
from outrider.platform.models.ops import Buffer, Collective, Linear, Op
from outrider.platform.models.sharding import Shard

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint


class AxisShard(NamedTuple):
    """One axis of a matrix: its size in the file, and the part of it that this rank reads."""

    size: int
    own: range


class WeightLoader:
    """Reads tensors by their full names. A `dry` loader only checks the files' headers, and returns empty tensors."""

    def __init__(self, checkpoint: "Checkpoint", dry: bool) -> None:
        self._checkpoint, self._dry = checkpoint, dry

    def vector(self, key: str, size: int) -> Tensor:
        self._checkpoint.check(key, size)
        return torch.empty(0) if self._dry else self._checkpoint.read(key, size)

    def matrix(self, key: str, outputs: AxisShard, inputs: AxisShard) -> tuple[Tensor, Tensor | None]:
        """Returns the weight, and its scales if it is in FP8."""
        self._checkpoint.check(key, *(shape := (outputs.size, inputs.size)))
        return (torch.empty(0), None) if self._dry else self._checkpoint.read_slice(key, shape, outputs.own, inputs.own)

    def linear(self, input: Buffer, output: Buffer, modules: dict[str, AxisShard], inputs: AxisShard) -> Linear:
        """Fuses several projections of one input. `modules` maps the name of each to its output axis."""
        read = [self.matrix(f"{name}.weight", outputs, inputs) for name, outputs in modules.items()]
        bias = None
        if f"{next(iter(modules))}.bias" in self._checkpoint.tensors:
            bias = _join([self.vector(f"{name}.bias", n)[own.start : own.stop] for name, (n, own) in modules.items()])
        scales = [own for _, own in read if own is not None]
        if len(scales) == len(read) and len({own.shape[1] for own in scales}) == 1:
            return Linear(input, output, _join([weight for weight, _ in read]), bias, scales=_join(scales))
        return Linear(input, output, _join([dequantize_fp8(*pair) for pair in read]), bias)


class LayerLoader:
    """Reads one layer's weights for an `Architecture`, which then needs to know nothing of stages or ranks."""

    def __init__(self, weights: WeightLoader, config: Any, shard: Shard, index: int, index_in_stage: int) -> None:
        self.index, self.index_in_stage = index, index_in_stage
        self._weights, self._shard, self._prefix = weights, shard, f"model.layers.{index}."
        self._hidden = AxisShard(config.hidden_size, range(config.hidden_size))
        self.queries, self.keys, self.intermediate = sharded_axes(config, shard)

    def norm_weight(self, module: str, size: int | None = None) -> Tensor:
        return self._weights.vector(f"{self._prefix}{module}.weight", size or self._hidden.size)

    def column_parallel(
        self, input: Buffer, output: Buffer, modules: Sequence[str], outputs: Sequence[AxisShard]
    ) -> Linear:
        """Fused projections from the hidden size. A rank computes only its own outputs of each."""
        named = {self._prefix + module: axis for module, axis in zip(modules, outputs, strict=True)}
        return self._weights.linear(input, output, named, self._hidden)

    def row_parallel_residual(self, input: Buffer, module: str, inputs: AxisShard) -> Iterator[Op]:
        """A projection that is added to HIDDEN. Only rank 0 adds the residual and the bias, before the all-reduce."""
        linear = self._weights.linear(input, Buffer.HIDDEN, {self._prefix + module: self._hidden}, inputs)
        yield replace(linear, bias=None) if self._shard.rank else replace(linear, accumulate=True)
        if self._shard.collectives:
            yield Collective(Buffer.HIDDEN, self._shard.collectives.sum)


def sharded_axes(config: Any, shard: Shard) -> tuple[AxisShard, AxisShard, AxisShard]:
    """The output axes of the query, key and gate projections."""
    heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, head_dim(config)
    return (
        AxisShard(heads * dim, shard.heads(heads, dim)),
        AxisShard(kv_heads * dim, shard.heads(kv_heads, dim)),
        AxisShard(config.intermediate_size, shard.mlp(config.intermediate_size)),
    )


def _join(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
