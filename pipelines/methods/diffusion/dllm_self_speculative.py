"""Self-speculation: draft the next few rounds from the last pass's proposals, and verify them all in one round."""

from outrider.pipelines.diffusion.basic_parts import MultiBranchPolicy
from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Proposals
from outrider.pipelines.diffusion.parts import BranchOutput, DiffusionPart, DiffusionParts, diffusion_part
from outrider.pipelines.registry.diffusion import register_diffusion


@diffusion_part("self-speculative")
class SelfSpeculativeBranching(MultiBranchPolicy):
    """Forks a chain of canvases, and keeps the last one that plain decoding would have reached."""

    exact = True

    def fork(self, anchor: Canvas, proposals: Proposals, window: DecodeWindow, parts: DiffusionParts) -> list[Canvas]:
        chain = [anchor]
        while len(chain) < self.branches and len(proposals.masked_in(chain[-1], window.span).positions):
            chain.append(parts.fill_masks(chain[-1], proposals, window))
        # A canvas with no open mask would win without being verified.
        return [canvas for canvas in chain[1:] if len(canvas.mask_positions(window.span))]

    def select(
        self, branches: list[Canvas], outputs: list[BranchOutput], window: DecodeWindow, parts: DiffusionParts
    ) -> int:
        for index, (canvas, output) in enumerate(zip(branches[:-1], outputs, strict=False)):
            assert output.proposals
            if not parts.fill_masks(canvas, output.proposals, window).equals(branches[index + 1]):
                return index
        return len(branches) - 1

    def find_conflict(self, parts: DiffusionParts) -> DiffusionPart | None:
        """Drafting calls the other parts on canvases that may be rejected, and skips rounds."""
        return next((other for other in parts if other.is_stateful), None)


register_diffusion(
    "dllm-self-speculative",
    "Verifies several drafted steps in one round, and returns the tokens of plain decoding.",
    "Gao et al., Self Speculative Decoding for Diffusion Large Language Models",
    deviations="The drafted steps form a chain. The procedure is derived from the paper's abstract.",
    branching="self-speculative",
)
