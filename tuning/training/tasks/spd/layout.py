"""Which hidden states of each earlier token the speculation module can see when it drafts.

The *anchors* are the target's layers whose inputs the module reads. A token's *level* is the index of the last anchor
that it has reached. The *fill* is how many tokens are in the pipeline, the newest included: 1 just after a flush, and
at most the number of stages.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SpdRows:
    """The rows of a pass, each a position at a level. A training pass has several levels of one position."""

    levels: Tensor
    positions: Tensor

    @classmethod
    def spanning(cls, starts: Mapping[int, int], stop: int, device: torch.device) -> "SpdRows":
        """Each level from its start, one level after another."""
        spans = {level: torch.arange(start, stop, device=device) for level, start in starts.items()}
        levels = [torch.full_like(span, level) for level, span in spans.items()]
        return cls(torch.cat(levels), torch.cat(list(spans.values())))

    def last(self, count: int) -> "SpdRows":
        return SpdRows(self.levels[-count:], self.positions[-count:])


@dataclass(frozen=True)
class SpdLayout:
    """The pipeline's stages and the module's anchor layers, from which the attention mask follows."""

    stage_layers: tuple[int, ...]
    anchors: tuple[int, ...]

    @property
    def stages(self) -> int:
        return len(self.stage_layers)

    @property
    def deepest(self) -> int:
        return len(self.anchors) - 1

    def level(self, depth: int) -> int:
        """The level of a token that has finished this many stages."""
        return bisect_right(self.anchors, sum(self.stage_layers[:depth])) - 1

    def seen(self, level: int, fill: int) -> list[int]:
        """The level at which a row sees the token 0, 1, ... `stages` places back. Beyond that, all are the deepest.

        The paper counts the fill from the row, and so lets an older row see shallow states of tokens that have left
        the pipeline. Counted from the newest token, as here, every row sees what it will see in decoding.
        """
        depth = next((depth for depth in range(self.stages) if self.level(depth) >= level), self.stages)
        earlier = range(depth + 1, depth + 1 + self.stages)
        return [level, *(self.level(other) if other < fill else self.deepest for other in earlier)]

    def starts(self, fill: int, first: int, layers: int) -> dict[int, int]:
        """By level, the earliest position that the drafts from `first` on depend on. Level 0, which drafts, is last."""
        in_flight = dict.fromkeys(self.seen(0, fill)[1:], max(0, first - layers * (fill - 1)))
        return dict(sorted(({0: first} | in_flight | {self.deepest: 0}).items(), reverse=True))

    def mask(self, queries: SpdRows, keys: SpdRows, fill: int) -> Tensor:
        table = torch.tensor([self.seen(level, fill) for level in range(self.deepest + 1)], device=keys.levels.device)
        gaps = queries.positions[:, None] - keys.positions
        return (gaps >= 0) & (table[queries.levels[:, None], gaps.clamp(0, self.stages)] == keys.levels)

    def fill_shares(self, acceptance: float) -> list[float]:
        """How often a token is drafted at each fill, from 1 up."""
        refilling = [(1 - acceptance) * acceptance**hits for hits in range(self.stages - 1)]
        return [*refilling, acceptance ** (self.stages - 1)]


def count_accepted(hits: Sequence[Sequence[bool]]) -> int:
    """Simulates the pipeline over a reply. `hits[fill - 1][t]` is whether drafted token t is right at that fill."""
    count = streak = 0
    for by_fill in zip(*hits, strict=True):
        hit = by_fill[min(streak, len(hits) - 1)]
        count, streak = count + hit, streak + 1 if hit else 0
    return count
