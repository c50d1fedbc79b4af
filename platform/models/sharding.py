"""The part of each matrix that one of several ranks holds, under tensor parallelism."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from outrider.platform.checkpoints.fp8 import MAX_SCALE_GROUP


class Collectives(Protocol):
    """The other ranks. Both calls work in place, and every rank must make them."""

    def sum(self, rows: Tensor) -> None: ...

    def gather(self, rows: Tensor) -> None:
        """Each rank has its `Shard.vocabulary` in the first columns, and ends with everyone's in order."""


@dataclass(frozen=True)
class Shard:
    """A rank has whole heads and a slice of the MLP, so it meets the others only twice in a layer."""

    rank: int = 0
    world_size: int = 1
    collectives: Collectives | None = None  # a shard that is only measured has none

    def heads(self, count: int, dim: int = 1) -> range:
        """Their rows, at `dim` for a head. With fewer heads than ranks, neighbours have copies of one."""
        first = self.rank * count // self.world_size
        return range(first * dim, (first + max(1, count // self.world_size)) * dim)

    def mlp(self, width: int) -> range:
        """In whole blocks of FP8 scales where it can be, which also suits the kernels' tiles."""
        unit = MAX_SCALE_GROUP if width % MAX_SCALE_GROUP == 0 and width >= MAX_SCALE_GROUP * self.world_size else 1
        return range(*(rank * (width // unit) // self.world_size * unit for rank in (self.rank, self.rank + 1)))

    def vocab_rows(self, size: int) -> range:
        """The last rank's may be shorter."""
        each = -(-size // self.world_size)
        return range(size)[self.rank * each : (self.rank + 1) * each]


UNSHARDED = Shard()


def tensor_parallel_sizes(config: Any) -> list[int]:
    """The numbers of ranks that a native decoder divides over."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    return [
        ranks
        for ranks in range(1, min(heads, config.intermediate_size) + 1)
        if heads % ranks == 0
        and (kv_heads % ranks == 0 or ranks % kv_heads == 0)
        and Shard(ranks - 1, ranks).vocab_rows(config.vocab_size)
    ]
