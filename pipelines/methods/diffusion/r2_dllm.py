"""R²-dLLM: beside the threshold rule, commit what neighbours agree on, and what has stopped changing."""

import numpy as np

from outrider.pipelines.diffusion.basic_parts import ThresholdCommit
from outrider.pipelines.diffusion.canvas import Canvas, Floats, Proposals
from outrider.pipelines.diffusion.parts import diffusion_part, fraction
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import option


@diffusion_part("redundancy")
class RedundancyCommit(ThresholdCommit):
    """Also commits confident clusters, the best of adjacent equal proposals, and proposals that stay the same."""

    is_stateful = True

    cluster_size: int = option(3, "Adjacent positions in a cluster; one may be decoded", low=2, search=(2, 5))
    cluster_threshold: float = fraction(
        0.8, "The threshold for a cluster's mean, or for the best of a repeated token", search=(0.6, 0.95)
    )
    steady_rounds: int = option(3, "Rounds for which a steady proposal is unchanged", low=1, search=(2, 5))
    steady_threshold: float = fraction(0.8, "The threshold for a steady proposal", search=(0.6, 0.95))

    def begin(self) -> None:
        self._last, self._held = np.full(self.geometry.length, -1), np.zeros(self.geometry.length, int)

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        chosen = super().__call__(canvas, proposals, confidence)
        for rule in (self._confidence_clusters, self._token_clusters):  # each sees the commits of those before it
            if not chosen.all():
                chosen[~chosen] = rule(canvas.fill(proposals.select(chosen)), proposals.select(~chosen))
        return chosen | self._steady(proposals)

    def _confidence_clusters(self, canvas: Canvas, proposals: Proposals) -> Mask:
        at, probability, size = proposals.positions, proposals.probability, self.cluster_size
        chosen = np.zeros(len(at), bool)
        for start in range(max(self.geometry.start, at[0] - 1), min(at[-1] + 2, len(canvas)) - size + 1):
            own = np.arange(*at.searchsorted([start, start + size]))
            if size - 1 <= len(own) == canvas.masked[start : start + size].sum():  # and so none is another block's
                chosen[own] |= probability[own].mean() >= self.cluster_threshold
        return chosen

    def _token_clusters(self, canvas: Canvas, proposals: Proposals) -> Mask:
        """Adjacent masks that propose one token are unsure only of its place, so it goes in once."""
        probability, chosen = proposals.probability, np.zeros(len(proposals.tokens), bool)
        breaks = (np.diff(proposals.positions) > 1) | (np.diff(proposals.tokens) != 0)
        for run in np.split(np.arange(len(chosen)), np.flatnonzero(breaks) + 1):
            best = run[probability[run].argmax()]
            chosen[best] = len(run) > 1 and probability[best] > self.cluster_threshold
        return chosen

    def _steady(self, proposals: Proposals) -> Mask:
        at = proposals.positions
        self._held[at] = np.where(self._last[at] == proposals.tokens, self._held[at] + 1, 1)
        self._last[at] = proposals.tokens
        return (self._held[at] >= self.steady_rounds) & (proposals.probability >= self.steady_threshold)


register_diffusion(
    "r2-dllm",
    "Also commits clusters of fairly confident tokens, and tokens that have held for some rounds.",
    "R²-dLLM",
    deviations="These are its training-free rules. The authors' best figures also need their fine-tuning, and they use "
    "`cache=dual`. Unlike in theirs, a cluster's decoded token may lie just outside the block, and the best "
    "mask is forced only when no rule commits any.",
    commit="redundancy",
)
