"""LocalLeap: a confident mask is an anchor, and the masks near it are committed at a lower threshold."""

import numpy as np

from outrider.pipelines.diffusion.basic_parts import ThresholdCommit
from outrider.pipelines.diffusion.canvas import Canvas, Floats, Proposals
from outrider.pipelines.diffusion.parts import diffusion_part, fraction
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import option


@diffusion_part("anchored")
class AnchoredCommit(ThresholdCommit):
    """Commits the anchors, which pass `threshold`, and the masks near them that pass `near_threshold`."""

    near_threshold: float = fraction(0.75, "The threshold near an anchor; 0.8 suits Dream", search=(0.5, 0.9))
    radius: int = option(4, "How many positions from an anchor count as near", low=0, search=(1, 8))

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        anchors, at = super().__call__(canvas, proposals, confidence), proposals.positions
        near = (np.abs(at[:, None] - at[anchors]) <= self.radius).any(1)
        return anchors | (near & (proposals.probability >= self.near_threshold))


register_diffusion(
    "localleap",
    "Commits the confident tokens, and their neighbours at a lower threshold.",
    "LocalLeap",
    deviations="It follows a third party's reimplementation.",
    commit="anchored",
)
