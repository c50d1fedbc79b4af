"""BACD and TCCF: a threshold that follows the block's own confidence, and small blocks once the reasoning is over.

The small blocks nest in the model's grid, so that what is cached stays exact.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Floats, Proposals
from outrider.pipelines.diffusion.parts import BlockPolicy, Commit, diffusion_part, fraction
from outrider.pipelines.diffusion.plan import encode_option
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint


@diffusion_part("bounded")
class BoundedCommit(Commit):
    """Uses as its threshold the mean probability of the block's commits, between `min_threshold` and `threshold`."""

    is_stateful = True

    threshold: float = fraction(0.9, "Commit every token at least this probable", search=(0.5, 0.99))
    min_threshold: float = fraction(0.6, "The lowest that the threshold may fall to", search=(0.3, 0.9))

    def begin(self) -> None:
        self._seen = np.full(self.geometry.length, np.nan, np.float32)  # each position's last probability

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        block, probability = self.geometry.block(int(proposals.positions[0])), proposals.probability
        committed = self._seen[block][~canvas.masked[block] & ~np.isnan(self._seen[block])]
        self._seen[proposals.positions] = probability
        level = committed.mean() if len(committed) else probability.max()
        return probability >= min(max(level, self.min_threshold), self.threshold)


@diffusion_part("coarse-to-fine")
class CoarseToFineBlocks(BlockPolicy):
    """Opens blocks of `block_size` until the reasoning ends, and blocks of `fine_block_size` after that."""

    think_end: str = option("</think>", "The text that closes the reasoning")
    fine_block_size: int = option(1, "The block size after the reasoning", low=1, high=65536, search=[1, 2, 4])

    def load(self, checkpoint: "Checkpoint") -> None:
        self._marker = encode_option(checkpoint, "think_end", self.think_end)

    def advance(self, canvas: Canvas) -> DecodeWindow:
        block, size = self.geometry.block(canvas.first_mask), self.fine_block_size
        if (first := self._first_fine(canvas, block.start)) is None:
            return self.make_window(block)
        start = canvas.first_mask - (canvas.first_mask - first) % size
        fine = range(max(start, block.start), min(start + size, block.stop))
        if self.geometry.attention == "full":
            return self.make_window(fine)
        return DecodeWindow((fine,), fine.stop, fine_block_starts=range(first, len(canvas), size))

    def _first_fine(self, canvas: Canvas, settled: int) -> int | None:
        start, width = self.geometry.start, len(self._marker)
        if settled - start < width:
            return None
        found = np.flatnonzero((sliding_window_view(canvas.tokens[start:settled], width) == self._marker).all(1))
        return self.geometry.block(start + int(found[0]) + width - 1).stop if len(found) else None


register_diffusion(
    "bacd-tccf",
    "Adapts the threshold within each block, and answers in smaller blocks than it reasons in.",
    "Bounded Adaptive Confidence Decoding, and Think Coarse, Critic Fine",
    deviations="The small blocks start after the block that closes the reasoning. The paper reasons with "
    "`block_size=16`.",
    blocks="coarse-to-fine",
    commit="bounded",
)
