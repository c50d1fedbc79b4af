"""Convolutional decoding: in place of blocks, a mask's confidence is weighted by how much text lies around it."""

import numpy as np

from outrider.pipelines.diffusion.canvas import Canvas, Floats, Proposals
from outrider.pipelines.diffusion.parts import Confidence, diffusion_part
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.settings.schema import option


@diffusion_part("convolved")
class ConvolvedConfidence(Confidence):
    """Weights a proposal's probability by the number of decoded tokens near it."""

    kernel_size: int = option(51, "The width of the neighbourhood of a mask", low=2, high=65536, search=(8, 128))
    kernel_scale: float = option(1.0, "The weight is tanh(this * decoded neighbours)", low=0, search=(0.05, 1.0))

    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        text, at, half = np.flatnonzero(~canvas.masked), proposals.positions, self.kernel_size // 2
        near = text.searchsorted(at + half, "right") - text.searchsorted(at - half)
        return proposals.probability * np.tanh(self.kernel_scale * near, dtype=np.float32)


register_diffusion(
    "conv-decoding",
    "Has no blocks, and favours the masks that lie near decoded text.",
    "Convolutional decoding",
    deviations="Only the form that ranks the masks is built: not the one that reveals them at random, nor the "
    "fine-tuning.",
    blocks="whole",
    confidence="convolved",
)
