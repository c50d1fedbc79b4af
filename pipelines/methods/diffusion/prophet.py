"""Prophet: fill every mask at once when the answer's best tokens are far enough ahead of the runners-up."""

from outrider.pipelines.diffusion.canvas import Canvas, Proposals
from outrider.pipelines.diffusion.parts import EarlyStop, diffusion_part
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.settings.schema import option


@diffusion_part("prophet")
class ProphetEarlyStop(EarlyStop):
    """Stops when the mean logit gap of the answer's masks reaches the gap required in this third of the reply."""

    attention, is_stateful = "full", True

    early_gap: float = option(7.5, "The mean logit gap needed in the reply's first third", low=0, search=(5, 12))
    middle_gap: float = option(5.0, "The mean logit gap needed in the second third", low=0, search=(3, 8))
    late_gap: float = option(2.5, "The mean logit gap needed in the last third", low=0, search=(1, 5))
    answer_start: int = option(0, "Where in the reply the answer begins", low=0)
    answer_length: int | None = option(None, "The answer's tokens; by default all from answer_start on", low=1)

    def begin(self) -> None:
        start = self.geometry.start + self.answer_start
        self._answer = range(start, start + (self.answer_length or self.geometry.length))

    def __call__(self, canvas: Canvas, proposals: Proposals) -> bool:
        progress = canvas.num_filled / (canvas.num_filled + len(proposals.positions))
        needed = self.early_gap if progress < 0.33 else self.middle_gap if progress < 0.67 else self.late_gap
        gaps = proposals.masked_in(canvas, self._answer).gap
        return bool(len(gaps) and gaps.mean() >= needed)


register_diffusion(
    "prophet",
    "Stops early, once the answer's best tokens lead by enough.",
    "Li et al., Diffusion Language Models Know the Answer Before Decoding",
    deviations="The authors pin a phrase into the canvas to know where the answer is. Here you say where, or all masks "
    "count.",
    early_stop="prophet",
)
