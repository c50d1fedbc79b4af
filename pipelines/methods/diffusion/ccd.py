"""CCD: prefer the masks that have stayed among the most confident, and sample each from its mean distribution.

A candidate must be tracked for `history` + 1 rounds, so committing several in a round takes more `tracked_masks`.
"""

from collections import deque

import numpy as np

from outrider.pipelines.diffusion.basic_parts import EntropyConfidence
from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Floats, Proposals, best_first
from outrider.pipelines.diffusion.parts import Commit, DiffusionPart, DiffusionParts, Resample, diffusion_part
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import option

_ABOVE_ANY_ENTROPY = 32


@diffusion_part("coherent")
class CoherentConfidence(EntropyConfidence):
    """Ranks first the candidates: the masks that were tracked in this round and in the last `history` rounds."""

    is_stateful, reads_probs = True, True

    tracked_masks: int = option(4, "How many of the lowest-entropy masks a round tracks", low=1, search=(2, 16))
    history: int = option(2, "Earlier rounds that must have tracked a candidate", low=1, high=256, search=(1, 3))

    def begin(self) -> None:
        self._earlier = deque[dict[int, Floats]]([{}] * self.history, self.history)

    def refine(self, canvas: Canvas, proposals: Proposals, window: DecodeWindow, resample: Resample) -> Proposals:
        own = proposals.masked_in(canvas, window.span)
        tracked = own.select(np.sort(best_first(-own.entropy)[: self.tracked_masks]))
        assert tracked.probs is not None
        rounds = [*self._earlier, dict(zip(tracked.positions.tolist(), tracked.probs, strict=True))]
        self._earlier.append(rounds[-1])
        self._candidates = [at for at in rounds[-1] if all(at in each for each in rounds)]
        if not self._candidates:
            return proposals
        which = np.isin(proposals.positions, self._candidates)
        means = np.mean([[each[at] for at in self._candidates] for each in rounds], axis=0)
        sampled = resample(canvas, proposals.select(which)._replace(probs=means))
        tokens, logprob_stats = proposals.tokens.copy(), proposals.logprob_stats.copy()
        tokens[which], logprob_stats[which] = sampled.tokens, sampled.logprob_stats
        return Proposals(proposals.positions, tokens, logprob_stats)

    def __call__(self, canvas: Canvas, proposals: Proposals) -> Floats:
        confidence = super().__call__(canvas, proposals)
        return np.where(np.isin(proposals.positions, self._candidates), confidence, confidence - _ABOVE_ANY_ENTROPY)

    def find_conflict(self, parts: DiffusionParts) -> DiffusionPart | None:
        """A branch is scored on its own device, which does not have the earlier distributions."""
        return parts.branching if parts.branching.max_branches > 1 else None


@diffusion_part("low-entropy")
class LowEntropyCommit(Commit):
    """Commits the proposals whose entropy is at most `max_entropy`."""

    max_entropy: float = option(0.5, "Commit every candidate within this many nats", low=0, high=16, search=(0.05, 1.5))

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        return -confidence <= self.max_entropy

    def find_conflict(self, parts: DiffusionParts) -> DiffusionPart | None:
        return None if isinstance(parts.confidence, EntropyConfidence) else parts.confidence


register_diffusion(
    "ccd",
    "Averages each confident mask's predictions over rounds, and commits those that stayed consistent.",
    "Coherent Contextual Decoding",
    deviations="It follows a summary of the paper, and `max_entropy` is this project's. With `commit=quota` it has the "
    "paper's fixed budget. The defaults allow little more than one token a round, far short of the paper's "
    "speed-up.",
    confidence="coherent",
    commit="low-entropy",
)
