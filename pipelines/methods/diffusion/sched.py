"""SchED: fill every mask at once when the gap between the two best logits passes a threshold that keeps falling."""

from typing import get_args

import numpy as np

from outrider.pipelines.diffusion.basic_parts import ThresholdCurve, interpolate_threshold
from outrider.pipelines.diffusion.canvas import Canvas, Proposals
from outrider.pipelines.diffusion.parts import EarlyStop, diffusion_part, fraction
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.settings.schema import option


@diffusion_part("sched")
class SchedEarlyStop(EarlyStop):
    """Stops when the proposals are steady, and their logit gap reaches `required_gap`."""

    attention, is_stateful = "full", True

    schedule: ThresholdCurve = option("cosine", "How the required gap falls", search=list(get_args(ThresholdCurve)))
    high_gap: float = option(7.5, "The logit gap required at the start", low=0, search=(4, 12))
    low_gap: float = option(2.5, "The logit gap required at the end", low=0, search=(0, 4))
    decay: float = option(4.0, "The decay rate of the exponential schedule", low=0)
    quantile: float | None = fraction(None, "Use this quantile of the masks' gaps, not their mean")
    max_change: float = fraction(0.0, "The share of proposals that may differ from last round's")
    patience: int = option(0, "Further rounds for which max_change must hold", low=0)
    min_progress: float = fraction(0.0, "The share of masks to fill first")

    def begin(self) -> None:
        self._last, self._steady = np.full(self.geometry.length, -1), 0

    def __call__(self, canvas: Canvas, proposals: Proposals) -> bool:
        changed = (self._last[proposals.positions] != proposals.tokens).mean()
        self._steady = self._steady + 1 if canvas.num_filled and changed <= self.max_change else 0
        self._last[proposals.positions] = proposals.tokens
        progress = canvas.num_filled / max(1, canvas.num_filled + len(proposals.positions) - 1)
        gap = proposals.gap.mean() if self.quantile is None else np.quantile(proposals.gap, self.quantile)
        may_stop = self._steady > self.patience and progress >= self.min_progress
        return may_stop and bool(gap >= self.required_gap(progress))

    def required_gap(self, progress: float) -> float:
        return interpolate_threshold(self.schedule, self.high_gap, self.low_gap, progress, self.decay)


register_diffusion(
    "sched",
    "Stops early, once the masks' best tokens lead by more than a falling threshold.",
    "Mohamed et al., Fast-Decoding Diffusion Language Models via Progress-Aware Confidence Schedules",
    deviations="Progress is the share of masks filled, which is the paper's share of steps under its one token a step.",
    early_stop="sched",
)
