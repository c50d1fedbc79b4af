"""A part for outrider's diffusion loop. It combines with any other method's: --set commit=my-diffusion."""

from outrider.parts import Canvas, Commit, Floats, Mask, Proposals, diffusion, option


@diffusion("my-diffusion")
class ClearLead(Commit):
    """Commits every token that leads its runner-up by enough."""

    lead: float = option(0.8, "The least difference in probability", low=0, high=1, search=(0.3, 0.95))

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        return proposals.margin >= self.lead  # if none does, the loop takes the most confident
