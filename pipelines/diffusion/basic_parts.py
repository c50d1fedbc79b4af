"""How a bar moves from one value to another as a reply's masks fill.

The parts that plain decoding is made of, and the simplest choices beside them.
"""

import math
from typing import Literal, get_args

import numpy as np

from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Floats, Proposals, best_first
from outrider.pipelines.diffusion.parts import (
    BlockPolicy,
    BranchingPolicy,
    BranchOutput,
    CachePolicy,
    Commit,
    Confidence,
    EarlyStop,
    RowPlan,
    diffusion_part,
)
from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import option


class BlockFeatureCommit(Commit):
    """Gathers a filter's input, in its fit as in use: the latest probability at each position, filled or not."""

    is_stateful = True

    def begin(self) -> None:
        self._probability = np.zeros(self.geometry.length, np.float32)

    def observed_positions(self, frame: DecodeWindow) -> range:
        return range(self.geometry.block(frame.span.start).start, self.geometry.block(frame.span[-1]).stop)

    def observe(self, verdict: BranchOutput) -> None:
        assert verdict.proposals
        self._probability[verdict.proposals.positions] = verdict.proposals.probability

    def features(self, block: range) -> Floats:
        return np.pad(self._probability[block.start : block.stop], (0, self.geometry.block_size - len(block)))


ThresholdCurve = Literal["linear", "cosine", "exponential"]


def interpolate_threshold(
    curve: ThresholdCurve, first: float, last: float, progress: float, decay: float = 4.0
) -> float:
    """`progress` runs from 0 to 1. The exponential curve only comes near `last`."""
    left = {
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "exponential": math.exp(-decay * progress),
    }
    return last + (first - last) * left[curve]


@diffusion_part("sequential")
class SequentialBlocks(BlockPolicy):
    exact = True

    def advance(self, canvas: Canvas) -> DecodeWindow:
        return self.make_window(self.geometry.block(canvas.first_mask))


@diffusion_part("whole")
class WholeReplyBlocks(BlockPolicy):
    """Every mask is open from the start."""

    attention = "full"

    def advance(self, canvas: Canvas) -> DecodeWindow:
        return self.make_window(range(self.geometry.start, len(canvas)))


@diffusion_part("none")
class NoCache(CachePolicy):
    exact = True

    def plan_rows(self, canvas: Canvas, frame: DecodeWindow) -> RowPlan:
        return RowPlan(range(frame.end))


@diffusion_part("exact")
class ExactCache(CachePolicy):
    """Under block attention, the next pass stores a finished block. Under full attention nothing can be stored."""

    exact = True

    def begin(self) -> None:
        self._stored = 0

    def plan_rows(self, canvas: Canvas, frame: DecodeWindow) -> RowPlan:
        start = self._stored
        if self.geometry.attention == "block":
            self._stored = self.geometry.block(canvas.first_mask).start
        return RowPlan(range(start, frame.end), cached=range(start, self._stored))


@diffusion_part("probability")
class ProbabilityConfidence(Confidence):
    exact = True

    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        return proposals.probability


@diffusion_part("margin")
class MarginConfidence(Confidence):
    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        return proposals.margin


@diffusion_part("entropy")
class EntropyConfidence(Confidence):
    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        return -proposals.entropy


@diffusion_part("leftmost")
class LeftmostConfidence(Confidence):
    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        return -proposals.positions.astype(np.float32)


@diffusion_part("quota")
class QuotaCommit(Commit):
    tokens_per_round: int = option(1, "Commit so many of the most confident", low=1)

    @property
    def exact(self) -> bool:
        return self.tokens_per_round == 1

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        return best_first(confidence).argsort() < self.tokens_per_round


@diffusion_part("threshold")
class ThresholdCommit(Commit):
    """In a rule that extends it, this bar moves in the same way, and the rule's own further bars stay put."""

    threshold: float = option(0.9, "Commit every token at least this probable", low=0, high=1, search=(0.5, 0.99))
    # Choices, since a range could not hold the default.
    final_threshold: float | None = option(
        None, "What the bar moves to as the reply's masks fill", low=0, high=1, search=[None, 0.3, 0.5, 0.7, 0.9, 0.99]
    )
    threshold_curve: ThresholdCurve = option("linear", "How it moves there", search=list(get_args(ThresholdCurve)))

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        return proposals.probability >= self.current_threshold(canvas)

    def current_threshold(self, canvas: Canvas) -> float:
        if self.final_threshold is None:
            return self.threshold
        progress = canvas.num_filled / (canvas.num_filled + int(canvas.masked.sum()))
        return interpolate_threshold(self.threshold_curve, self.threshold, self.final_threshold, progress)


@diffusion_part("none")
class NoBranching(BranchingPolicy):
    exact = True


@diffusion_part("none")
class NoEarlyStop(EarlyStop):
    exact, reads_suffix = True, False
