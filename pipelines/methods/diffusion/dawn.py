"""DAWN: attention shows which positions depend on which, and masks with safe dependencies get a lower threshold."""

from typing import TYPE_CHECKING

import numpy as np

from outrider.pipelines.diffusion.basic_parts import ThresholdCommit
from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Floats, Proposals, best_first
from outrider.pipelines.diffusion.parts import BranchOutput, DiffusionPart, DiffusionParts, diffusion_part, fraction
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint


@diffusion_part("dependent")
class DependencyCommit(ThresholdCommit):
    """Also commits the masks that depend on confident text, and masks that do not depend on each other."""

    is_stateful = True

    attention_layers: int = option(4, "How many of the last layers' attention weights are averaged", low=1)
    sink_threshold: float = fraction(
        0.01, "Ignore a position that gets more attention than this on average", search=(0.01, 0.2)
    )
    edge_threshold: float = fraction(0.07, "The attention that makes a dependency", search=(0.03, 0.15))
    induced_threshold: float = fraction(0.7, "The threshold for masks that depend on confident text", search=(0.5, 0.9))
    independent_threshold: float = fraction(0.75, "The threshold for unrelated masks", search=(0.5, 0.9))

    def load(self, checkpoint: "Checkpoint") -> None:
        if checkpoint.is_oracle or (checkpoint.denoiser_spec and checkpoint.denoiser_spec.infills):
            raise InputError(
                f"commit=dependent reads attention weights, which {checkpoint.name} cannot report. "
                "Choose another commit, or a model whose architecture runs natively."
            )
        self.attention_layers = min(self.attention_layers, checkpoint.num_layers)

    def begin(self) -> None:
        self._probability = np.zeros(self.geometry.length, np.float32)  # each position's latest, filled or not

    def observed_positions(self, window: DecodeWindow) -> range:
        return range(window.span.stop)

    def observe(self, output: BranchOutput) -> None:
        assert output.proposals and output.attention_weights
        self._probability[output.proposals.positions] = output.proposals.probability
        self._first, weights = output.attention_weights
        self._depends = (weights >= self.edge_threshold) & (weights.mean(0) <= self.sink_threshold)

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        at, probability = proposals.positions, proposals.probability
        depends, confident = self._depends[at - self._first], super().__call__(canvas, proposals, confidence)
        anchors = (~canvas.masked & (self._probability >= self.current_threshold(canvas)))[: depends.shape[1]]
        induced = depends[:, anchors].any(1) & (probability >= self.induced_threshold)
        among, chosen = depends[:, at], confident | induced
        free = ~chosen & ~among[:, confident & induced].any(1) & (probability >= self.independent_threshold)
        for index in best_first(probability):
            if free[index]:
                chosen[index] = True
                free &= ~(among[index] | among[:, index])
        return chosen

    def find_conflict(self, parts: DiffusionParts) -> DiffusionPart | None:
        """With the blocks on several devices, no device would see all the rows."""
        return parts.blocks if parts.blocks.spread else None


register_diffusion(
    "dawn",
    "Also commits fairly confident tokens that attend to confident text, or do not attend to each other.",
    "DAWN",
    deviations="Under a cache, which the authors do not use, sinks are found from the rows that were computed.",
    commit="dependent",
)
