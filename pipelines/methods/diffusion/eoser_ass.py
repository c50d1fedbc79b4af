"""EOSER and ASS: decode with no blocks, hold back the end token at first, and double the commits at each round."""

from typing import Literal

import numpy as np

from outrider.pipelines.diffusion.canvas import Canvas, Floats, Proposals, best_first
from outrider.pipelines.diffusion.parts import Commit, Confidence, diffusion_part, fraction
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import option


@diffusion_part("eoser")
class EosRejectionConfidence(Confidence):
    """Lowers the confidence of end tokens, by a weight that rises to 1 as the reply fills."""

    attention = "full"  # progress needs a reply of a set length

    end_weight: float = fraction(0.01, "An end token's first weight; 0.4 suits pace=even", search=(0, 0.6))
    pace: Literal["ascending", "even"] = option("ascending", "How end_weight rises to 1; match the commit rule")

    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        filled, masks = canvas.num_filled, canvas.num_masks
        progress = (2 * filled + 1) / masks if self.pace == "ascending" else filled / max(1, masks - 1)
        weight = self.end_weight + (1 - self.end_weight) * min(1, progress)
        ends = np.isin(proposals.tokens, list(self.geometry.eos_token_ids))
        return np.where(ends, weight * proposals.probability, proposals.probability)


@diffusion_part("ascending")
class AscendingCommit(Commit):
    """Commits twice as many tokens in each round as in the round before."""

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        count = canvas.num_filled + 1  # 1, 2, 4 and so on
        last = len(confidence) - count < 2 * count  # too few would be left for another doubling
        return best_first(confidence).argsort() < (len(confidence) if last else count)


register_diffusion(
    "eoser-ass",
    "Decodes the whole reply in a logarithmic number of rounds, holding back its end at first.",
    "EOS Early Rejection and Ascending Step-Size",
    deviations="There is no reinforcement learning. Both rules go by the number of masks filled, which gives the "
    "paper's steps and lets them combine with other parts.",
    blocks="whole",
    confidence="eoser",
    commit="ascending",
)
