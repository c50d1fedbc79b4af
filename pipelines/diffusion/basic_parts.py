"""The parts of plain decoding, the simplest alternatives to them, and bases that several methods' parts share."""

import math
from dataclasses import dataclass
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
    fraction,
)
from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import option

ThresholdCurve = Literal["linear", "cosine", "exponential"]


def interpolate_threshold(
    curve: ThresholdCurve, first: float, last: float, progress: float, decay: float = 4.0
) -> float:
    """Moves from `first` to `last` as `progress` goes from 0 to 1. The exponential curve only comes near `last`."""
    left = {
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "exponential": math.exp(-decay * progress),
    }
    return last + (first - last) * left[curve]


@diffusion_part("sequential")
class SequentialBlocks(BlockPolicy):
    """Opens the first unfinished block."""

    exact = True

    def advance(self, canvas: Canvas) -> DecodeWindow:
        return self.make_window(self.geometry.block(canvas.first_mask))


@diffusion_part("whole")
class WholeReplyBlocks(BlockPolicy):
    """Opens every mask from the start."""

    attention = "full"

    def advance(self, canvas: Canvas) -> DecodeWindow:
        return self.make_window(range(self.geometry.start, len(canvas)))


@diffusion_part("none")
class NoCache(CachePolicy):
    """Computes every row in every round."""

    exact = True

    def plan_rows(self, canvas: Canvas, window: DecodeWindow) -> RowPlan:
        return RowPlan(range(window.end))


@diffusion_part("exact")
class ExactCache(CachePolicy):
    """Under block attention, stores each finished block in the next pass. Under full attention, stores nothing."""

    exact = True

    def begin(self) -> None:
        self._stored = 0

    def plan_rows(self, canvas: Canvas, window: DecodeWindow) -> RowPlan:
        start = self._stored
        if self.geometry.attention == "block":
            self._stored = self.geometry.block(canvas.first_mask).start
        return RowPlan(range(start, window.end), cached=range(start, self._stored))


@diffusion_part("probability")
class ProbabilityConfidence(Confidence):
    """Ranks by the proposal's probability."""

    exact = True

    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        return proposals.probability


@diffusion_part("margin")
class MarginConfidence(Confidence):
    """Ranks by the difference between the two best probabilities."""

    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        return proposals.margin


@diffusion_part("entropy")
class EntropyConfidence(Confidence):
    """Ranks the lowest entropy first."""

    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        return -proposals.entropy


@diffusion_part("leftmost")
class LeftmostConfidence(Confidence):
    """Ranks from left to right."""

    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        return -proposals.positions.astype(np.float32)


@diffusion_part("quota")
class QuotaCommit(Commit):
    """Commits a fixed number of proposals."""

    tokens_per_round: int = option(1, "How many of the most confident proposals a round commits", low=1)

    @property
    def exact(self) -> bool:
        return self.tokens_per_round == 1

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        return best_first(confidence).argsort() < self.tokens_per_round


@diffusion_part("threshold")
class ThresholdCommit(Commit):
    """Commits the proposals that reach `threshold`, which may move. A subclass's further thresholds stay fixed."""

    threshold: float = fraction(0.9, "Commit every token at least this probable", search=(0.5, 0.99))
    # A sweep searches a list, because a range could not include None.
    final_threshold: float | None = fraction(
        None, "The threshold once the reply is all filled", search=[None, 0.3, 0.5, 0.7, 0.9, 0.99]
    )
    threshold_curve: ThresholdCurve = option(
        "linear", "The curve to final_threshold", search=list(get_args(ThresholdCurve))
    )

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        return proposals.probability >= self.current_threshold(canvas)

    def current_threshold(self, canvas: Canvas) -> float:
        if self.final_threshold is None:
            return self.threshold
        progress = canvas.num_filled / canvas.num_masks
        return interpolate_threshold(self.threshold_curve, self.threshold, self.final_threshold, progress)


class BlockFeatureCommit(Commit):
    """Gathers the input of Learn2PD's filter, in training as in decoding: each position's latest probability."""

    is_stateful = True

    def begin(self) -> None:
        self._probability = np.zeros(self.geometry.length, np.float32)

    def observed_positions(self, window: DecodeWindow) -> range:
        return range(self.geometry.block(window.span.start).start, self.geometry.block(window.span[-1]).stop)

    def observe(self, output: BranchOutput) -> None:
        assert output.proposals
        self._probability[output.proposals.positions] = output.proposals.probability

    def features(self, block: range) -> Floats:
        return np.pad(self._probability[block.start : block.stop], (0, self.geometry.block_size - len(block)))


@dataclass(kw_only=True)
class MultiBranchPolicy(BranchingPolicy):
    """The base of the branching policies that have a `branches` option."""

    branches: int = option(4, "The most canvases in a round, the anchor included", low=1, high=256, search=(2, 8))

    @property
    def max_branches(self) -> int:  # type: ignore[override]
        return self.branches


@diffusion_part("none")
class NoBranching(BranchingPolicy):
    """Evaluates one canvas in each round."""

    exact = True


@diffusion_part("none")
class NoEarlyStop(EarlyStop):
    """Never stops early."""

    exact, reads_suffix = True, False


PLAIN_KINDS = SequentialBlocks, ExactCache, ProbabilityConfidence, QuotaCommit, NoBranching, NoEarlyStop
