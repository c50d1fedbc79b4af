"""DAWN: attention says which positions depend on which. Lower the bar beside sure text, and for unrelated masks."""

from typing import TYPE_CHECKING

import numpy as np

from outrider.pipelines.diffusion.basic_parts import ThresholdCommit
from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Floats, Proposals, best_first
from outrider.pipelines.diffusion.parts import BranchOutput, DiffusionPart, DiffusionParts, diffusion_part
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint


@diffusion_part("dependent")
class DependencyCommit(ThresholdCommit):
    is_stateful = True

    attention_layers: int = option(4, "The last so many, whose attention is averaged", low=1)
    sink_threshold: float = option(
        0.01, "Ignore a position that draws more attention than this on average", low=0, high=1, search=(0.01, 0.2)
    )
    edge_threshold: float = option(0.07, "The attention that makes a dependency", low=0, high=1, search=(0.03, 0.15))
    induced_threshold: float = option(0.7, "For masks that depend on sure text", low=0, high=1, search=(0.5, 0.9))
    independent_threshold: float = option(0.75, "For masks unrelated to each other", low=0, high=1, search=(0.5, 0.9))

    def load(self, checkpoint: "Checkpoint") -> None:
        if checkpoint.is_oracle or (checkpoint.denoiser_spec and checkpoint.denoiser_spec.infills):
            raise InputError(
                f"commit=dependent reads attention weights, which {checkpoint.name} cannot report. "
                "Choose another commit, or a model that runs on the c or torch back end."
            )
        self.attention_layers = min(self.attention_layers, checkpoint.num_layers)

    def begin(self) -> None:
        self._probability = np.zeros(self.geometry.length, np.float32)  # the latest, filled or not

    def observed_positions(self, frame: DecodeWindow) -> range:
        return range(frame.span.stop)

    def observe(self, verdict: BranchOutput) -> None:
        assert verdict.proposals and verdict.attention_weights
        self._probability[verdict.proposals.positions] = verdict.proposals.probability
        self._first, weights = verdict.attention_weights
        self._depends = (weights >= self.edge_threshold) & (weights.mean(0) <= self.sink_threshold)

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        at, probability = proposals.positions, proposals.probability
        depends, sure = self._depends[at - self._first], super().__call__(canvas, proposals, confidence)
        anchors = (~canvas.masked & (self._probability >= self.current_threshold(canvas)))[: depends.shape[1]]
        induced = depends[:, anchors].any(1) & (probability >= self.induced_threshold)
        among, chosen = depends[:, at], sure | induced
        free = ~chosen & ~among[:, sure & induced].any(1) & (probability >= self.independent_threshold)
        for index in best_first(probability):
            if free[index]:
                chosen[index] = True
                free &= ~(among[index] | among[:, index])
        return chosen

    def find_conflict(self, parts: DiffusionParts) -> DiffusionPart | None:
        """No one device would see all the rows."""
        return parts.blocks if parts.blocks.spread else None


register_diffusion(
    "dawn",
    "Also commits fairly confident tokens that attend to sure text, or do not attend to each other.",
    "DAWN",
    deviations="Under a cache, which the authors do not use, sinks are found from the rows that were computed.",
    commit="dependent",
)
