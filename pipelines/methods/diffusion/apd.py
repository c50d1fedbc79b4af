"""APD: commit proposals from the left, while a mixture with a small causal model samples the same tokens."""

import numpy as np

from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Floats, Proposals
from outrider.pipelines.diffusion.parts import (
    BlockPolicy,
    CachePolicy,
    Commit,
    DiffusionPart,
    DiffusionParts,
    DraftScoreRequest,
    Resample,
    RowPlan,
    ScoreWithDraft,
    diffusion_part,
    fraction,
)
from outrider.pipelines.engine.actions import LoopCoroutine
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import option

_CHUNK = 16  # proposals scored in one call. The chunks after the first mismatch are never scored
_UNDERFLOW = 1e-45


@diffusion_part("verified")
class DraftVerifiedCommit(Commit):
    """Commits the first proposal, and then each next one that the mixture with the draft model also samples."""

    is_stateful, reads_probs, needs_draft = True, True, True

    mixture_weight: float = fraction(0.5, "The denoiser's weight in the mixture. Higher commits more", search=(0, 0.9))

    def query_draft_model(
        self, canvas: Canvas, proposals: Proposals, window: DecodeWindow, score: ScoreWithDraft, resample: Resample
    ) -> LoopCoroutine[None]:
        own = proposals.masked_in(canvas, window.span)
        at, text, count = own.positions, canvas.fill(own).tokens, 1
        for first in range(1, len(at), _CHUNK):
            chunk = own.select(np.arange(first, min(first + _CHUNK, len(at))))
            start = int(chunk.positions[0])
            logits = yield from score(DraftScoreRequest(text[: chunk.positions[-1] + 1].tolist(), start))
            if len((chunk := chunk.select(chunk.positions < start + len(logits))).positions):
                sampled = resample(canvas, self._mixed(chunk, logits[chunk.positions - start]))
                count += int((sampled.tokens == chunk.tokens).cumprod().sum())
            if count < first + _CHUNK:
                break
        self._last = at[count - 1]

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        return proposals.positions <= self._last

    def find_conflict(self, parts: DiffusionParts) -> DiffusionPart | None:
        """A confidence that reads the distributions replaces the denoiser's samples, which this rule compares."""
        return parts.confidence if parts.confidence.reads_probs else None

    def _mixed(self, proposals: Proposals, logits: Floats) -> Proposals:
        """The mixture over the ids that both models have. It is not normalised, which sampling does not need."""
        assert proposals.probs is not None
        shared = min(logits.shape[1], proposals.probs.shape[1])
        own = np.log(np.maximum(proposals.probs[:, :shared], _UNDERFLOW))
        mixed = self.mixture_weight * own + (1 - self.mixture_weight) * logits[:, :shared]
        return proposals._replace(probs=np.exp(mixed - mixed.max(1, keepdims=True)))


@diffusion_part("leading")
class LeadingBlocks(BlockPolicy):
    """Opens the `max_lookahead` positions from the first mask on, and hides the rest from the model."""

    attention, shows_suffix = "full", False

    max_lookahead: int = option(100, "Positions shown to the model, from the first mask on", low=1, search=(8, 200))

    def advance(self, canvas: Canvas) -> DecodeWindow:
        end = min(canvas.first_mask + self.max_lookahead, len(canvas))
        return DecodeWindow((range(canvas.first_mask, end),), end)


@diffusion_part("trailing")
class TrailingCache(CachePolicy):
    """Caches the text that is far enough behind the first mask, and never refreshes it."""

    attention, is_stateful = "full", True

    recompute_window: int = option(16, "Tokens recomputed, up to last round's first mask", low=1, search=(4, 32))

    def begin(self) -> None:
        self._start = 0

    def plan_rows(self, canvas: Canvas, window: DecodeWindow) -> RowPlan:
        start, self._start = self._start, max(0, canvas.first_mask + 1 - self.recompute_window)
        return RowPlan(range(start, window.end), cached=range(start, self._start))


register_diffusion(
    "apd",
    "Commits from the left, as far as a mixture with a small causal model agrees.",
    "Israel et al., Accelerating Diffusion LLMs via Adaptive Parallel Decoding",
    deviations="Both samples share one noise, as the paper says. The authors' code takes the second greedily.",
    blocks="leading",
    cache="trailing",
    commit="verified",
)
