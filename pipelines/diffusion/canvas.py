"""The data of diffusion decoding: the canvas, its blocks, and the tokens that a forward pass proposes."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from outrider.platform.core.segments import Int32Array, Mask, Readout
from outrider.platform.models.diffusion.spec import AttentionKind, BlockGrid

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Canvas:
    """The prompt and then the reply, in which the positions that are still to be decoded hold the mask token.

    `masked` flags those positions, because a prompt may hold the mask token as ordinary text.
    """

    tokens: Int32Array
    masked: Mask
    num_filled: int = 0  # how many masks have been filled

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def first_mask(self) -> int:
        """The position of the first mask, or the canvas's length. Every token before it is final."""
        return int(self.masked.argmax()) if self.masked.any() else len(self)

    @property
    def num_masks(self) -> int:
        """How many masks the canvas began with."""
        return self.num_filled + int(self.masked.sum())

    def mask_positions(self, span: range) -> Int32Array:
        return (np.flatnonzero(self.masked[span.start : span.stop]) + span.start).astype(np.int32)

    def fill(self, chosen: "Proposals") -> "Canvas":
        tokens, masked = self.tokens.copy(), self.masked.copy()
        tokens[chosen.positions], masked[chosen.positions] = chosen.tokens, False
        return Canvas(tokens, masked, self.num_filled + len(chosen.positions))

    def equals(self, other: "Canvas", stop: int | None = None) -> bool:
        return np.array_equal(self.tokens[:stop], other.tokens[:stop])  # a filled position never holds the mask's id


class Proposals(NamedTuple):
    """A sampled token for each of some positions, in ascending order. The statistics are at temperature 1."""

    positions: Int32Array
    tokens: Int32Array
    logprob_stats: Floats  # as in a Readout
    probs: Floats | None = None  # [masks, vocabulary], if a part has `reads_probs`

    @classmethod
    def from_readout(cls, positions: Int32Array, readout: Readout) -> Self:
        stats = np.empty((0, 4), np.float32) if readout.logprob_stats is None else readout.logprob_stats
        return cls(positions, np.array([ranked[0] for ranked in readout.tokens], np.int32), stats)

    @property
    def probability(self) -> Floats:
        return np.exp(self.logprob_stats[:, 0])

    @property
    def gap(self) -> Floats:
        """The difference between the two best logits."""
        return self.logprob_stats[:, 1] - self.logprob_stats[:, 2]

    @property
    def margin(self) -> Floats:
        """The difference between the two best probabilities."""
        return np.exp(self.logprob_stats[:, 1]) - np.exp(self.logprob_stats[:, 2])

    @property
    def entropy(self) -> Floats:
        return self.logprob_stats[:, 3]

    def select(self, which: Mask | NDArray[np.intp]) -> Self:
        probs = None if self.probs is None else self.probs[which]
        return type(self)(self.positions[which], self.tokens[which], self.logprob_stats[which], probs)

    def masked_in(self, canvas: Canvas, span: range) -> Self:
        """The proposals within `span` whose positions are still masked in `canvas`."""
        at = self.positions
        return self.select((span.start <= at) & (at < span.stop) & canvas.masked[at])


class RowAttention(NamedTuple):
    """How much each row of a forward pass attended to each position."""

    first: int  # the first row's position
    weights: Floats  # [rows, positions from 0]


@dataclass(frozen=True)
class CanvasGeometry:
    """How one request's canvas is cut into blocks, and how the model attends over them."""

    start: int  # the reply's first position
    length: int
    block_size: int
    attention: AttentionKind
    grid: BlockGrid
    shifted: bool
    mask_id: int
    eos_token_ids: frozenset[int]  # empty if the request has `ignore_eos`

    def block(self, position: int) -> range:
        if self.grid == "prompt-block" and position < self.start:
            return range(self.start)
        first = position - (position - (0 if self.grid == "absolute" else self.start)) % self.block_size
        return range(max(0, first), min(first + self.block_size, self.length))

    def attention_end(self, position: int) -> int:
        """The position after the last that `position` attends to."""
        return self.length if self.attention == "full" else self.block(position).stop


@dataclass(frozen=True)
class DecodeWindow:
    """The blocks in which a round may commit, and how much of the canvas the model is shown."""

    blocks: tuple[range, ...]  # the open blocks, from left to right
    end: int  # the model is shown the positions before this
    may_wait: frozenset[range] = frozenset()  # the open blocks that need not commit a token in this round
    fine_block_starts: range = range(0)  # where block attention is cut finer than the model's grid

    @property
    def span(self) -> range:
        return range(self.blocks[0].start, self.blocks[-1].stop)


def best_first(confidence: Floats) -> NDArray[np.intp]:
    """The indices by descending confidence. A tie goes to the lower position."""
    return np.argsort(-confidence, kind="stable")
