"""DSB: the block slides with the first mask, and takes in a position for each that is decoded."""

from typing import Literal

from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow
from outrider.pipelines.diffusion.parts import BlockPolicy, CachePolicy, RowPlan, diffusion_part
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.settings.schema import option


@diffusion_part("sliding")
class SlidingBlocks(BlockPolicy):
    """Opens a block that starts at the first mask."""

    is_stateful = True  # the block moves in every round

    slide: Literal["constant", "greedy"] = option(
        "constant", "Whether block_size bounds the block's length, or only its masks", search=["constant", "greedy"]
    )

    def advance(self, canvas: Canvas) -> DecodeWindow:
        start = canvas.first_mask
        decoded = int((~canvas.masked[start:]).sum()) if self.slide == "greedy" else 0
        return self.make_window(range(start, min(start + self.geometry.block_size + decoded, len(canvas))))


@diffusion_part("sliding")
class SlidingCache(CachePolicy):
    """A dual cache that also computes the text just before the block, whose states have not settled yet."""

    attention, is_stateful, computes_suffix = "full", True, False

    prefix_window: int = option(
        24, "The fewest tokens before the block to compute; 4 suits Dream", low=0, search=(0, 32)
    )

    def begin(self) -> None:
        self._start = self._end = self._refreshed = 0

    def plan_rows(self, canvas: Canvas, window: DecodeWindow) -> RowPlan:
        rows = range(max(0, min(window.span.start - self.prefix_window, self._start)), window.span.stop)
        if window.end != self._end or canvas.num_filled - self._refreshed >= self.geometry.block_size:
            rows, self._refreshed = range(window.end), canvas.num_filled
        self._start, self._end = window.span.start, window.end
        return RowPlan(rows, cached=rows)


register_diffusion(
    "dsb",
    "Decodes in a block that slides along the reply, over a cache that follows it.",
    "Dynamic Sliding Block",
    blocks="sliding",
    cache="sliding",
    commit="threshold",
)
