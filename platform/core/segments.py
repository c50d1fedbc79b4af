"""The nouns of the one model operation: what goes into a pass, and what comes out.

Chains of passes that a device runs by itself, and their tokens before the host has seen them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor


Int32Array = NDArray[np.int32]
Mask = NDArray[np.bool_]
TokenBitmask = NDArray[np.uint32]  # a bit for each token id, lowest first


@dataclass(frozen=True)
class LogitAdjustments:
    """Changes to logits. A row of `amounts` is: bias, whether `repetition` applies, amount to subtract."""

    token_ids: Int32Array
    amounts: NDArray[np.float32]
    repetition_penalty: float
    token_bitmask: TokenBitmask | None = None  # any other token is banned

    def banned_mask(self, size: int) -> Mask:
        """Of the first so many ids."""
        assert self.token_bitmask is not None
        return np.unpackbits(self.token_bitmask.view(np.uint8), count=size, bitorder="little") == 0


@dataclass(frozen=True)
class SamplingMetadata:
    """How one row's token is chosen: edits, then the filters, then the argmax under the noise."""

    temperature: float = 0.0
    noise_key: int = 0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    adjustments: LogitAdjustments | None = None


@dataclass(frozen=True)
class OutputSpec:
    """Which reductions to make on the device. The default asks for nothing, and only fills the cache."""

    rows: Sequence[int] = ()  # ascending
    sampling: Sequence[SamplingMetadata] = ()  # one for each of `rows`, or none
    num_candidates: int = 1  # how many tokens to rank under each draw
    num_logprobs: int = 0  # how many of the model's own likeliest tokens to report with each draw
    vocab_size: int | None = None  # draw only ids below this
    logprob_stats: bool = False  # how sure each draw is
    logits: bool = False
    hidden_states: bool = False  # the final normed state of `rows`; from a stage, the state that it hands on
    aux_hidden_layers: Sequence[
        int
    ] = ()  # layers whose input to return for every row; `layers.stop` is the last one's raw output
    attention_layers: int = 0  # over how many of the last layers to average every row's attention weights

    def clamped_to(self, vocabulary: int) -> "OutputSpec":
        """This request, cut to what a model with that many tokens can give."""
        if self.sampling and len(self.sampling) != len(self.rows):
            raise ValueError("A Want needs one draw for each row, or none.")
        size = min(self.vocab_size or vocabulary, vocabulary)
        return replace(
            self,
            vocab_size=size,
            num_candidates=min(self.num_candidates, size),
            num_logprobs=min(self.num_logprobs, size),
        )


@dataclass
class Readout:
    """The answer to a Want, with an entry for each wanted row. Tensors are float32, on the model's device."""

    tokens: list[list[int]] = field(default_factory=list)  # best first; -1 comes first if a logit was not finite
    confidences: list[list[float]] = field(default_factory=list)  # the softmax of the scores that ranked them
    alternatives: list[dict[int, float]] = field(default_factory=list)  # log-probabilities before edits, best first
    logprobs: list[float] = field(default_factory=list)  # of the drawn token, if alternatives were asked for
    # [rows, 4], after edits and before temperature: the log-probabilities of the drawn token, the likeliest and the
    # runner-up, and the entropy
    logprob_stats: NDArray[np.float32] | None = None
    processed_logprobs: list[float] = field(
        default_factory=list
    )  # with those: the drawn token's, after temperature and filters
    logits: "Tensor | None" = None
    hidden_states: "Tensor | None" = None
    aux_hidden_states: "dict[int, Tensor]" = field(default_factory=dict)
    attention_weights: "Tensor | None" = (
        None  # [every row, the segment's keys]: the mean over heads and the wanted layers
    )


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of one sequence in a pass."""

    tokens: Sequence[int]
    positions: Sequence[int] | Int32Array
    slots: Int32Array  # where each row's keys and values are written; a write may overwrite
    context: Int32Array  # the cached slots that it reads, in logical order
    output_spec: OutputSpec = OutputSpec()
    attention_mask: Mask | None = (
        None  # [rows, m]: the last m of context + slots; the earlier ones are seen. None is causal
    )
    input_hidden_states: "Tensor | None" = None  # hidden rows, in place of the tokens' embeddings

    def __len__(self) -> int:
        return len(self.slots)

    @cached_property
    def key_slots(self) -> Int32Array:
        return np.concatenate((self.context, self.slots), dtype=np.int32)

    @cached_property
    def tail_mask(self) -> Mask:
        return (
            np.tri(len(self), dtype=bool)
            if self.attention_mask is None
            else np.ascontiguousarray(self.attention_mask, bool)
        )

    def full_mask(self, window: int | None = None) -> Mask:
        """[rows, keys]: all that each row attends to. A window counts visible keys, so it suits trees too."""
        visible = np.ones((len(self), len(self.key_slots)), bool)
        visible[:, -self.tail_mask.shape[1] :] = self.tail_mask
        if window:
            visible &= visible.cumsum(1) > np.asarray(self.positions)[:, None] + 1 - window
        return visible


def tree_mask(parents: Sequence[int]) -> Mask:
    """Each row sees itself and its ancestors. Parents come before their children, and a root's parent is -1."""
    mask = np.eye(len(parents), dtype=bool)
    for row, parent in enumerate(parents):
        if parent >= 0:
            mask[row] |= mask[parent]
    return mask


def block_mask(ends: Sequence[int]) -> Mask:
    """Each row sees the whole of its own block and of those before it. `ends` are the blocks' ends, in rows."""
    rows = np.arange(ends[-1])
    return rows < np.asarray(ends)[np.searchsorted(ends, rows, side="right"), None]


@dataclass(frozen=True)
class DeviceChain:
    """A pass that draws one token, and then a pass for each drawn token but the last, which draws the next."""

    segment: Segment  # its last row sees all of its keys, and is the only one wanted
    slots: Int32Array  # one for each further pass
    sampling: Sequence[SamplingMetadata]  # likewise

    def __len__(self) -> int:
        return 1 + len(self.slots)


@dataclass(frozen=True, eq=False)
class PendingTokens(Sequence[int]):
    """Tokens that end with some that a device may still be drawing.

    To read or to pickle them waits for the device. A model on that device takes them from `source` instead.
    """

    source: "Tensor"
    indices: range  # of the drawn tokens, in `source`
    fetch: Callable[[], list[int]]  # the whole of `source`
    host_tokens: Sequence[int] = ()

    def with_first(self, token: int) -> "PendingTokens":
        return replace(self, host_tokens=(token, *self.host_tokens))

    def __len__(self) -> int:
        return len(self.host_tokens) + len(self.indices)

    def __iter__(self) -> Iterator[int]:
        yield from self.host_tokens
        yield from map(self.fetch().__getitem__, self.indices)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
