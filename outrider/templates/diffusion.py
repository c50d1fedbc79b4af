"""A part for outrider's diffusion loop. Any diffusion method can use it, with --set commit=my-method."""

from outrider.parts import Canvas, Commit, Floats, Mask, Proposals, diffusion, option


@diffusion("my-method")
class ClearLead(Commit):
    """Commits every token that is far enough ahead of the second likeliest."""

    lead: float = option(0.8, "The smallest lead in probability", low=0, high=1, search=(0.3, 0.95))

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        return proposals.margin >= self.lead  # if none passes, the loop commits the most confident
