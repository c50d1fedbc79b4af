"""Learn2PD: a small fitted filter says which proposals are final, and the canvas is cut where the end is predicted."""

from typing import TYPE_CHECKING

import numpy as np

from outrider.pipelines.diffusion.basic_parts import BlockFeatureCommit
from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Floats, Proposals
from outrider.pipelines.diffusion.parts import BlockPolicy, diffusion_part, fraction
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import Mask
from outrider.platform.models.predictors.commit_filter import CommitFilter
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint


@diffusion_part("learned")
class LearnedCommit(BlockFeatureCommit):
    """Commits the proposals that the fitted filter rates as final, and the most confident one."""

    filter: str | None = option(None, "The folder that `outrider train learn2pd` wrote")
    filter_threshold: float = fraction(0.96, "Commit a token that the filter rates above this", search=(0.7, 0.99))

    def load(self, checkpoint: "Checkpoint") -> None:
        if self.filter is None:
            raise InputError("commit=learned needs a filter. Make one with `outrider train learn2pd`, and set filter.")
        self._filter = CommitFilter(self.filter)
        self.fitted_block_size = self._filter.width

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        at, p_final = proposals.positions, np.zeros(len(canvas), np.float32)
        for block in set(map(self.geometry.block, at.tolist())):  # other block policies may open several at once
            p_final[block.start : block.stop] = self._filter(self.features(block))[: len(block)]
        return (p_final[at] > self.filter_threshold) | (np.arange(len(at)) == confidence.argmax())


@diffusion_part("truncated")
class TruncatedBlocks(BlockPolicy):
    """End-of-text prediction: hides the canvas after the predicted end token from the model."""

    attention, is_stateful, reads_suffix = "full", True, True

    def begin(self) -> None:
        self._end = self.geometry.length
        self._ends: Proposals | None = None  # last round's proposals of an end token

    def revise(self, window: DecodeWindow, canvas: Canvas, proposals: Proposals) -> DecodeWindow:
        self._ends = proposals.select(np.isin(proposals.tokens, list(self.geometry.eos_token_ids)))
        return window

    def advance(self, canvas: Canvas) -> DecodeWindow:
        if self._ends and len(at := self._ends.positions):
            committed = ~canvas.masked[at]
            self._end = 1 + int(at[committed.argmax() if committed.any() else self._ends.probability.argmax()])
        if self._end <= canvas.first_mask:
            self._end = len(canvas)
        block = self.geometry.block(canvas.first_mask)
        return DecodeWindow((range(block.start, min(block.stop, self._end)),), self._end)


register_diffusion(
    "learn2pd",
    "Commits what a small fitted filter takes to be final, and drops the canvas after the predicted end.",
    "Learning to Parallel Decode",
    deviations="If the text reaches the cut with no end token, the rest of the canvas opens again, where the authors' "
    "reply stops. Their `.pth` files are not read.",
    blocks="truncated",
    commit="learned",
)
