"""D2F: a block opens before the previous block is finished, and several blocks are decoded in one pass.

With `spread=synchronous`, devices exchange keys and values at every layer, and give the same tokens as one device. With
`spread=stale`, a block reads the other blocks' entries from the round before, on any number of devices.
"""

from itertools import pairwise
from typing import Literal

from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow
from outrider.pipelines.diffusion.parts import BlockPolicy, DiffusionPart, DiffusionParts, diffusion_part, fraction
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.settings.schema import option


@diffusion_part("pipelined")
class PipelinedBlocks(BlockPolicy):
    """Opens the next block as soon as enough of the newest block is filled."""

    attention, is_stateful = "block", True

    add_threshold: float = fraction(0.1, "Open a block when this share of the previous block is filled", search=(0, 1))
    act_threshold: float = fraction(0.95, "A block must commit once the previous block is this full")
    max_blocks: int = option(4, "The most blocks that are open at once", low=1, high=256, search=(2, 8))
    spread: Literal["synchronous", "stale"] = option("synchronous", "How blocks on different devices see each other")

    def begin(self) -> None:
        self._open: list[range] = []
        self._end = self.geometry.start

    def advance(self, canvas: Canvas) -> DecodeWindow:
        blocks = self._open = [block for block in self._open if block.stop > canvas.first_mask]
        if not blocks or (self._may_add(canvas) and self._filled(canvas, blocks[-1]) >= self.add_threshold):
            blocks.append(self.geometry.block(self._end))
            self._end = blocks[-1].stop
        waiting = (b for a, b in pairwise(blocks) if self._filled(canvas, a) < self.act_threshold)
        return self.make_window(*blocks, may_wait=frozenset(waiting))

    def find_conflict(self, parts: DiffusionParts) -> DiffusionPart | None:
        if self.spread == "stale" and parts.branching.max_branches > 1:  # the devices then hold branches, not blocks
            return parts.branching
        return None if parts.cache.exact else parts.cache

    def _may_add(self, canvas: Canvas) -> bool:
        ended = not self.geometry.eos_token_ids.isdisjoint(canvas.tokens[self.geometry.start : self._end].tolist())
        return not ended and self._end < len(canvas) and len(self._open) < self.max_blocks

    def _filled(self, canvas: Canvas, block: range) -> float:
        return 1 - float(canvas.masked[max(block.start, self.geometry.start) : block.stop].mean())


register_diffusion(
    "d2f",
    "Decodes several blocks at once, on one device or a block on each.",
    "Wang et al., Diffusion LLMs Can Do Faster-Than-AR Inference via Discrete Diffusion Forcing",
    deviations="Placing the open blocks on different devices is not in the paper.",
    blocks="pipelined",
    commit="threshold",
)
