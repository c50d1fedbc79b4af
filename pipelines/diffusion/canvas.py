"""The nouns of diffusion decoding: the text with its masks, how it is cut into blocks, and what a pass proposes."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from outrider.platform.core.segments import Int32Array, Mask
from outrider.platform.models.diffusion.spec import AttentionKind, BlockGrid

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Canvas:
    """The prompt and then the reply. Masks are flagged apart from their id, since a prompt may hold that id as text."""

    tokens: Int32Array
    masked: Mask
    num_filled: int = 0  # masks so far

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def first_mask(self) -> int:
        """The first mask, or the end. All before it is settled."""
        return int(self.masked.argmax()) if self.masked.any() else len(self)

    def mask_positions(self, span: range) -> Int32Array:
        return (np.flatnonzero(self.masked[span.start : span.stop]) + span.start).astype(np.int32)

    def fill(self, chosen: "Proposals") -> "Canvas":
        tokens, masked = self.tokens.copy(), self.masked.copy()
        tokens[chosen.positions], masked[chosen.positions] = chosen.tokens, False
        return Canvas(tokens, masked, self.num_filled + len(chosen.positions))

    def equals(self, other: "Canvas", stop: int | None = None) -> bool:
        return np.array_equal(self.tokens[:stop], other.tokens[:stop])  # a filled position never holds the mask's id


class Proposals(NamedTuple):
    """A token for each of some masks, in order of position. Its measures come before the temperature."""

    positions: Int32Array
    tokens: Int32Array
    logprob_stats: Floats  # as in a Readout
    probs: Floats | None = None  # [masks, vocabulary], if a part reads them

    @property
    def probability(self) -> Floats:
        return np.exp(self.logprob_stats[:, 0])

    @property
    def gap(self) -> Floats:
        """Between the two best logits."""
        return self.logprob_stats[:, 1] - self.logprob_stats[:, 2]

    @property
    def margin(self) -> Floats:
        """Between the two best probabilities."""
        return np.exp(self.logprob_stats[:, 1]) - np.exp(self.logprob_stats[:, 2])

    @property
    def entropy(self) -> Floats:
        return self.logprob_stats[:, 3]

    def select(self, which: Mask | NDArray[np.intp]) -> Self:
        distributions = None if self.probs is None else self.probs[which]
        return type(self)(self.positions[which], self.tokens[which], self.logprob_stats[which], distributions)

    def masked_in(self, canvas: Canvas, span: range) -> Self:
        """Those of the span that the canvas still has masked."""
        at = self.positions
        return self.select((span.start <= at) & (at < span.stop) & canvas.masked[at])


class RowAttention(NamedTuple):
    """How much each row of a pass attended to each position."""

    first: int  # the first row's position
    weights: Floats  # [rows, positions from 0]


class DraftScoreRequest(NamedTuple):
    """Text for the small causal model, which answers with its logits for each token from `start` on."""

    tokens: list[int]
    start: int
    cache_namespace: str = "causal"


@dataclass(frozen=True)
class CanvasGeometry:
    """One request's canvas, as its model reads it."""

    start: int  # of the reply
    length: int
    block_size: int
    attention: AttentionKind
    grid: BlockGrid
    shifted: bool
    mask_id: int
    eos_token_ids: frozenset[int]  # none, if the request ignores them

    def block(self, position: int) -> range:
        if self.grid == "prompt-block" and position < self.start:
            return range(self.start)
        first = position - (position - (0 if self.grid == "absolute" else self.start)) % self.block_size
        return range(max(0, first), min(first + self.block_size, self.length))

    def attention_end(self, position: int) -> int:
        """The end of what a position attends to."""
        return self.length if self.attention == "full" else self.block(position).stop


@dataclass(frozen=True)
class DecodeWindow:
    """Where a round may commit, and how much of the canvas the model is shown."""

    blocks: tuple[range, ...]  # open, from left to right
    end: int
    may_wait: frozenset[range] = frozenset()  # those that need not commit anything
    fine_block_starts: range = range(0)  # where block attention is cut finer than the model's grid

    @property
    def span(self) -> range:
        return range(self.blocks[0].start, self.blocks[-1].stop)


def best_first(confidence: Floats) -> NDArray[np.intp]:
    """A tie goes to the lower position."""
    return np.argsort(-confidence, kind="stable")
