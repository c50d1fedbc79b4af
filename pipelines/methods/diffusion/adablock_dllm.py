"""AdaBlock-dLLM: a block ends at the likeliest delimiter ahead, if the model is sure enough of one."""

from typing import TYPE_CHECKING

from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Proposals
from outrider.pipelines.diffusion.parts import BlockPolicy, diffusion_part, fraction
from outrider.pipelines.diffusion.plan import encode_option
from outrider.pipelines.registry.diffusion import register_diffusion
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint


@diffusion_part("delimited")
class DelimitedBlocks(BlockPolicy):
    """Ends each block after the likeliest delimiter, or else after `block_size` positions."""

    attention, is_stateful = "full", True

    delimiter: str = option("\n", "The token that may end a block")
    delimiter_threshold: float = fraction(
        0.3, "The probability that a delimiter needs; 0.5 suits Dream", search=(0.1, 0.7)
    )
    delimiter_window: float = fraction(0.25, "The share of the reply to search for a delimiter")

    def load(self, checkpoint: "Checkpoint") -> None:
        self._delimiter, *more = encode_option(checkpoint, "delimiter", self.delimiter)
        if more:
            raise InputError(f"delimiter must be one token, and {self.delimiter!r} is {1 + len(more)}. Give another.")

    def begin(self) -> None:
        self._block = range(0)
        self._ahead = int(self.delimiter_window * (self.geometry.length - self.geometry.start))

    def advance(self, canvas: Canvas) -> DecodeWindow:
        if (start := canvas.first_mask) in self._block:
            return self.make_window(self._block)
        # A block's first round is shown every position that the block might include.
        return self.make_window(range(start, min(start + max(self._ahead, self.geometry.block_size), len(canvas))))

    def revise(self, window: DecodeWindow, canvas: Canvas, proposals: Proposals) -> DecodeWindow:
        if (start := window.span.start) not in self._block:
            ahead = proposals.masked_in(canvas, range(start, start + self._ahead))
            ends = ahead.select((ahead.tokens == self._delimiter) & (ahead.probability >= self.delimiter_threshold))
            usual = min(start + self.geometry.block_size, len(canvas))
            self._block = range(start, ends.positions[ends.probability.argmax()] + 1 if len(ends.tokens) else usual)
        return self.make_window(self._block)


register_diffusion(
    "adablock-dllm",
    "Sizes each block so that it ends where a line does.",
    "AdaBlock-dLLM",
    blocks="delimited",
    commit="threshold",
)
