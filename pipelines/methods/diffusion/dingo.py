"""DINGO: propose the likeliest tokens for the open masks with which the reply can still match a regular expression.

DINGO takes the best path, so temperature has no effect. Tokens that hold only a part of a character are never used.
"""

from typing import TYPE_CHECKING

import numpy as np

from outrider.pipelines.diffusion.automaton import TokenAutomaton
from outrider.pipelines.diffusion.basic_parts import ProbabilityConfidence
from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Proposals
from outrider.pipelines.diffusion.parts import Resample, diffusion_part
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint

_UNDERFLOW = 1e-45  # an allowed token stays possible, however unlikely


@diffusion_part("constrained")
class ConstrainedConfidence(ProbabilityConfidence):
    """Replaces the proposals with the best matching path, so a commit rule may keep any subset of them."""

    exact, is_stateful, reads_probs = False, True, True

    regex: str | None = option(None, "A regular expression that the whole reply must match")

    def load(self, checkpoint: "Checkpoint") -> None:
        if self.regex is None:
            raise InputError("confidence=constrained needs a regular expression. Give it with --set regex=PATTERN.")
        if checkpoint.denoiser_spec and checkpoint.denoiser_spec.infills:
            raise InputError(f"{checkpoint.name} fills the masks in a text, so it has no reply for regex to match.")
        self._automaton = TokenAutomaton.compile(self.regex, checkpoint)

    def refine(self, canvas: Canvas, proposals: Proposals, window: DecodeWindow, resample: Resample) -> Proposals:
        assert proposals.probs is not None
        start, at = self.geometry.start, proposals.positions - self.geometry.start
        logprobs = np.log(np.maximum(proposals.probs, _UNDERFLOW))
        scores = dict(zip(at.tolist(), logprobs, strict=True))
        if (path := self._automaton.best_path(canvas.tokens[start:], self.geometry.mask_id, scores)) is None:
            raise InputError(
                f"No reply of {len(canvas) - start} tokens matches regex. Allow a space at its start, which this "
                "model's words may carry, or raise max_tokens if the canvas is not fixed."
            )
        chosen = logprobs[np.arange(len(at)), path[at]]
        return Proposals(proposals.positions, path[at], np.column_stack((chosen, proposals.logprob_stats[:, 1:])))


register_diffusion(
    "dingo",
    "Makes the reply match a regular expression, by the likeliest path through its automaton.",
    "DINGO",
    deviations="The procedure is derived from the paper's abstract.",
    confidence="constrained",
    commit="threshold",
)
