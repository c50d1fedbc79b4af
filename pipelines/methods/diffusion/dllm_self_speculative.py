"""Self-speculation: guess the next few steps from the last pass's proposals, and check them all in one round."""

from collections.abc import Sequence

from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Proposals
from outrider.pipelines.diffusion.parts import (
    BranchingPolicy,
    BranchOutput,
    DiffusionPart,
    DiffusionParts,
    diffusion_part,
)
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.settings.schema import option


@diffusion_part("self-speculative")
class SelfSpeculativeBranching(BranchingPolicy):
    exact = True

    branches: int = option(4, "In a round, the anchor included", low=1, high=256, search=(2, 8))

    @property
    def max_branches(self) -> int:  # type: ignore[override]
        return self.branches

    def fork(
        self, anchor: Canvas, proposals: Proposals, frame: DecodeWindow, parts: DiffusionParts
    ) -> Sequence[Canvas]:
        chain = [anchor]
        while len(chain) < self.branches and len(proposals.masked_in(chain[-1], frame.span).positions):
            chain.append(parts.fill_masks(chain[-1], proposals, frame))
        return [
            canvas for canvas in chain[1:] if len(canvas.mask_positions(frame.span))
        ]  # a finished one would go unchecked

    def select(
        self, branches: list[Canvas], verdicts: list[BranchOutput], frame: DecodeWindow, parts: DiffusionParts
    ) -> int:
        for index, (canvas, verdict) in enumerate(zip(branches[:-1], verdicts, strict=False)):
            assert verdict.proposals
            if not parts.fill_masks(canvas, verdict.proposals, frame).equals(branches[index + 1]):
                return index
        return len(branches) - 1

    def find_conflict(self, parts: DiffusionParts) -> DiffusionPart | None:
        """It tries steps out, and skips rounds."""
        return next((other for other in parts if other.is_stateful), None)


register_diffusion(
    "dllm-self-speculative",
    "Checks several guessed steps in one round, and returns the tokens of plain decoding.",
    "Gao et al., Self Speculative Decoding for Diffusion Large Language Models",
    deviations="The guesses form a chain. The procedure is derived from the paper's abstract.",
    branching="self-speculative",
)
