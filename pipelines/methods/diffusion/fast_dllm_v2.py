"""Fast-dLLM v2: a block is decoded in sub-blocks, over an exact cache of blocks and an approximate one inside them."""

from outrider.pipelines.diffusion.basic_parts import ExactCache
from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow
from outrider.pipelines.diffusion.parts import BlockPolicy, DiffusionPart, DiffusionParts, RowPlan, diffusion_part
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.settings.schema import option


@diffusion_part("sub-blocks")
class SubBlocks(BlockPolicy):
    """Opens one sub-block of the first unfinished block at a time."""

    sub_block_size: int = option(8, "How many positions are open at a time", low=1, search=[2, 4, 8, 16])

    def advance(self, canvas: Canvas) -> DecodeWindow:
        block = self.geometry.block(canvas.first_mask)
        start = canvas.first_mask - (canvas.first_mask - block.start) % self.sub_block_size
        return self.make_window(range(start, min(start + self.sub_block_size, block.stop)))


@diffusion_part("sub-block")
class SubBlockCache(ExactCache):
    """Computes the whole block while the sub-block's first token is masked, and after that only the sub-block."""

    attention, exact = "block", False

    def begin(self) -> None:
        super().begin()
        self._span = range(0)

    def plan_rows(self, canvas: Canvas, window: DecodeWindow) -> RowPlan:
        if window.span == self._span and not canvas.masked[window.span.start]:
            return RowPlan(window.span)
        self._span, rows = window.span, super().plan_rows(canvas, window).rows
        return RowPlan(rows, cached=rows)

    def find_conflict(self, parts: DiffusionParts) -> DiffusionPart | None:
        return parts.blocks if parts.blocks.spread else None


register_diffusion(
    "fast-dllm-v2",
    "Decodes a block-causal model in sub-blocks, with a cache inside the block too.",
    "Wu et al., Fast-dLLM v2",
    deviations="A block's first token competes with the others, where the authors' loop commits it unconditionally.",
    blocks="sub-blocks",
    cache="sub-block",
    commit="threshold",
)
