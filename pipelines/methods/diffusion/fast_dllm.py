"""Fast-dLLM: approximate caches that are refreshed as each block opens, and commits by confidence."""

import numpy as np

from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Floats, Proposals, best_first
from outrider.pipelines.diffusion.parts import CachePolicy, Commit, RowPlan, diffusion_part
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import option


@diffusion_part("prefix")
class ApproximatePrefixCache(CachePolicy):
    """Caches the text before the open block, whose entries then miss the block's commits until the next refresh."""

    def begin(self) -> None:
        self._span, self._stored = range(0), 0

    def plan_rows(self, canvas: Canvas, window: DecodeWindow) -> RowPlan:
        if window.span == self._span:
            return RowPlan(self.rows(window))
        # Under block attention stored entries stay exact, so a refresh starts at the last refresh's block.
        start = self._stored if self.geometry.attention == "block" else 0
        self._span, self._stored = window.span, self.geometry.block(canvas.first_mask).start
        return RowPlan(range(start, window.end), cached=range(start, window.end))

    def rows(self, window: DecodeWindow) -> range:
        return range(window.span.start, window.end)


@diffusion_part("dual")
class DualCache(ApproximatePrefixCache):
    """Caches the masks after the open block as well as the text before it."""

    computes_suffix = False

    def rows(self, window: DecodeWindow) -> range:
        return window.span


@diffusion_part("factor")
class FactorCommit(Commit):
    """Commits the largest number n of proposals for which (n + 1)(1 - their least probability) is at most `factor`."""

    factor: float = option(1.0, "Larger commits more. Up to 1, commits are the joint argmax", low=0, search=(0.3, 2.0))

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        order = best_first(proposals.probability)
        safe = np.arange(2, len(order) + 2) * (1 - proposals.probability[order]) <= self.factor
        return order.argsort() < safe.sum()


register_diffusion(
    "fast-dllm",
    "Commits every confident token of a block, over an approximate cache.",
    "Wu et al., Fast-dLLM",
    cache="dual",
    commit="threshold",
)
