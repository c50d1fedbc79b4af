"""Fast-dLLM: approximate caches that are refreshed as each block opens, and commits by confidence."""

import numpy as np

from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Floats, Proposals, best_first
from outrider.pipelines.diffusion.parts import CachePolicy, Commit, RowPlan, diffusion_part
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import option


@diffusion_part("prefix")
class ApproximatePrefixCache(CachePolicy):
    """What lies before the block is not computed again, and so misses the block's commits."""

    def begin(self) -> None:
        self._span, self._stored = range(0), 0

    def plan_rows(self, canvas: Canvas, frame: DecodeWindow) -> RowPlan:
        if frame.span == self._span:
            return RowPlan(self.rows(frame))
        # Under block attention what is stored stays right, so a refresh starts where the last one's block did.
        start = self._stored if self.geometry.attention == "block" else 0
        self._span, self._stored = frame.span, self.geometry.block(canvas.first_mask).start
        return RowPlan(range(start, frame.end), cached=range(start, frame.end))

    def rows(self, frame: DecodeWindow) -> range:
        return range(frame.span.start, frame.end)


@diffusion_part("dual")
class DualCache(ApproximatePrefixCache):
    """Nor is what lies after it."""

    computes_suffix = False

    def rows(self, frame: DecodeWindow) -> range:
        return frame.span


@diffusion_part("factor")
class FactorCommit(Commit):
    """The most tokens, n, for which (n + 1)(1 - the least of their probabilities) is within the factor."""

    factor: float = option(1.0, "Larger commits more. Up to 1, they are the joint argmax", low=0, search=(0.3, 2.0))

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
