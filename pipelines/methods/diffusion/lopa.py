"""LoPA: besides the ordinary commit, each branch fills one more mask. The branch left most confident wins."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from outrider.pipelines.diffusion.basic_parts import MultiBranchPolicy
from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Proposals, best_first
from outrider.pipelines.diffusion.parts import BranchScorer, Confidence, DiffusionParts, diffusion_part, fraction
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class MeanConfidenceScorer:
    """Scores a branch by the mean confidence of its open masks."""

    confidence: Confidence
    span: range

    def __call__(self, canvas: Canvas, proposals: Proposals) -> float:
        return float(self.confidence(canvas, proposals.masked_in(canvas, self.span)).mean())


@diffusion_part("lookahead")
class LookaheadBranching(MultiBranchPolicy):
    """Forks a branch for each of the most confident masks that the commit rule left."""

    full_window: bool = option(True, "Whether open blocks attend to the later ones too")
    finish_threshold: float = fraction(
        0.7, "The probability needed to fill the last open mask unverified", search=(0.5, 1)
    )
    sync: Literal["causal", "winner"] = option(
        "causal", "winner lets a block being cached see the open blocks, so the winner's cache is sent to every device"
    )

    def __post_init__(self) -> None:
        if self.sync == "winner" and not self.full_window:
            raise InputError("sync=winner needs full_window, without which the caches never differ. Drop one of them.")

    def begin(self) -> None:
        self.sees_window = "open and stored" if self.sync == "winner" else "open" if self.full_window else "no"

    def fork(self, anchor: Canvas, proposals: Proposals, window: DecodeWindow, parts: DiffusionParts) -> list[Canvas]:
        if len(anchor.mask_positions(window.span)) == 1 and (proposals.probability < self.finish_threshold).all():
            return []
        ranked = best_first(parts.confidence(anchor, proposals))[: self.branches - 1]
        return [anchor.fill(proposals.select(np.array([index]))) for index in ranked]

    def branch_scorer(self, branch: int, window: DecodeWindow, parts: DiffusionParts) -> BranchScorer:
        return MeanConfidenceScorer(parts.confidence, window.span)


register_diffusion(
    "lopa",
    "Looks one step ahead in the order of filling, with the branches on one device or one on each.",
    "Xu et al., LoPA: Scaling dLLM Inference via Lookahead Parallel Decoding",
    deviations="The anchor decides when all the branches open the next block, where the authors' code lets each "
    "decide. A branch that fills the last open mask wins unchecked, so its token must pass `finish_threshold`. The "
    "authors' rule is 0.",
    branching="lookahead",
    confidence="entropy",
    commit="threshold",
)
