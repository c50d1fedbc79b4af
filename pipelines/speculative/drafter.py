"""The drafter's side of speculation: the messages that it gets, and the base that every drafter extends."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.pipelines.speculative.tree import Tree
from outrider.platform.config import DecoderConfig
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Int32Array
from outrider.platform.profiling.cost import CostTable
from outrider.platform.sampling.sampler import Sampler

if TYPE_CHECKING:
    from outrider.platform.models.draft.head import DraftHead

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Needs:
    """What a drafter or an acceptance rule reads from the target's forward passes, besides the committed tokens."""

    anchors: Sequence[int] = ()  # layers whose inputs arrive in `Sync.states`. `num_layers` means the last one's output
    whole_prompt: bool = True  # whether those hidden states arrive for every prompt token, and not just for the last
    sampled_tokens: bool = False  # whether `Sync.sampled_tokens` is filled in
    top_logprobs: int = 0  # how many of the target's likeliest tokens at each row `Sync.top_logprobs` or a rule gets
    attention: int = 0  # over how many of the last layers `Sync.attention` is averaged
    scratch_slots: int = 0  # the most slots of the target's KV cache that the drafter borrows, as `Sync.borrowed_kv`
    logits: bool = False  # whether a rule gets `Readout.logits`
    hidden_states: bool = False  # whether a rule gets `Readout.hidden_states`

    def __or__(self, other: "Needs") -> "Needs":
        """What satisfies both."""
        merged = {name: max(own, getattr(other, name)) for name, own in vars(self).items() if name != "anchors"}
        return Needs(tuple(dict.fromkeys((*self.anchors, *other.anchors))), **merged)


class BorrowedKV(NamedTuple):
    """The target's cache, for a drafter that runs the target's weights. It lasts for one draft."""

    context: Int32Array  # of every committed token but the last. They are only to be read
    scratch: Int32Array  # fewer than were asked for if the cache is nearly full


class HiddenStates(NamedTuple):
    """The input of one of the target's layers, for consecutive positions."""

    layer: int
    start: int
    rows: NDArray[np.float32]


@dataclass(frozen=True)
class Sync:
    """What happened to a sequence since the drafter last heard of it, and how large a draft it can take."""

    request_id: int
    keep_length: int
    new_tokens: list[int]
    sampler: Sampler | None  # sent only with keep_length 0
    max_depth: int
    max_nodes: int
    unverified_tokens: Sequence[
        int
    ] = ()  # drafted tokens that the target is still checking. The draft is to follow them
    states: Sequence[HiddenStates] = ()  # those that have become known, of committed tokens and of `ahead`
    # The target's draw at each row of the last tree, accepted or not, by the row's path. A grammar may have changed it.
    sampled_tokens: Mapping[tuple[int, ...], int] = field(default_factory=dict)
    # Likewise its best successors, best first, with their log-probabilities.
    top_logprobs: Mapping[tuple[int, ...], Mapping[int, float]] = field(default_factory=dict)
    attention: NDArray[np.float32] | None = None  # that the last token with a state paid to itself and each before it
    borrowed_kv: BorrowedKV | None = None
    block_hashes: Mapping[int, bytes] = field(default_factory=dict)  # of an anonymous prompt, sent with `sampler`
    read_to: int | None = None  # how much of the prompt to read ahead, if not all of it
    needs_short_steps: bool = False  # whether reading a long prompt at once would stall other callers' streams


@dataclass(eq=False)
class History:
    """The drafter's copy of a sequence. Between calls it holds only committed tokens."""

    sampler: Sampler
    tokens: list[int] = field(default_factory=list)
    max_depth: int = 0
    max_nodes: int = 0
    unverified_tokens: Sequence[int] = ()
    num_assumed_tokens: int = 0  # how many of the last tokens are there only for the length of one draft
    num_forward_tokens: int = 0  # rows that a draft model has run for it since the last draft was sent
    counts: Counter[str] = field(default_factory=Counter)  # to add to the request's stats, with the next draft
    block_hashes: Mapping[int, bytes] = field(default_factory=dict)  # if the prompt is shared only in whole blocks
    read_to: int | None = None  # the position at which `read_ahead` stops, if the prompt is read in chunks
    needs_short_steps: bool = False  # as in the latest Sync

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[self.sampler.prompt_length :]


@dataclass(frozen=True)
class DrafterContext:
    """What a drafter is built from. Each is there if its method declared a need for it."""

    vocab_size: int  # the target's
    draft_model: Model | None = None
    target_cost: CostTable | None = None
    draft_cost: CostTable | None = None
    config: DecoderConfig | None = None
    head: "DraftHead | None" = None  # that `model` was loaded from, if it is not an ordinary model
    target: Model | None = None  # for a drafter with no model of its own, which runs beside it
    num_layers: int = 0  # the target's


class Drafter(ABC):
    def __init__(self) -> None:
        self.needs = Needs()
        self._histories: dict[int, History] = {}

    def propose(self, syncs: list[Sync]) -> list[Tree]:
        histories = [self.apply_sync(sync) for sync in syncs]
        return [_billed(tree, history) for tree, history in zip(self.draft(histories), histories, strict=True)]

    def read(self, syncs: list[Sync]) -> None:
        """Lets the drafter read these prompts while the target prefills them."""
        for sync in syncs:
            self.prefill(self.apply_sync(sync))

    def release(self, sync: Sync, finished: bool) -> None:
        """The sequence ended, or else it was cancelled or preempted."""
        try:
            self.forget(self.apply_sync(sync), finished)
        except Exception:  # nobody waits for this call, so the error would otherwise go unseen
            log.exception("The drafter failed to release a sequence")
        self._histories.pop(sync.request_id, None)

    def apply_sync(self, sync: Sync) -> History:
        if sync.sampler and sync.request_id not in self._histories:
            self._histories[sync.request_id] = History(sync.sampler, block_hashes=sync.block_hashes)
        history = self._histories[sync.request_id]
        history.tokens[sync.keep_length :] = sync.new_tokens
        history.max_depth, history.max_nodes, history.unverified_tokens = (
            sync.max_depth,
            sync.max_nodes,
            sync.unverified_tokens,
        )
        history.read_to, history.needs_short_steps = sync.read_to, sync.needs_short_steps
        self.observe(history, sync)
        return history

    @abstractmethod
    def draft(self, histories: list[History]) -> list[Tree]:
        """A tree for each, within its `max_depth` and `max_nodes`."""

    def prefill(self, history: History) -> None:  # noqa: B027 (optional)
        """Does early what the sequence's first draft would have to."""

    def observe(self, history: History, sync: Sync) -> None:  # noqa: B027 (optional)
        """Learns from what the target saw."""

    def prepare(self, sequences: list[int]) -> None:  # noqa: B027 (optional)
        """Works while the target verifies these sequences' drafts, if the schedule asks for that."""

    def forget(self, history: History, finished: bool) -> None:  # noqa: B027 (optional)
        """Frees whatever was kept for the sequence."""


def _billed(tree: Tree, history: History) -> Tree:
    counts = {**history.counts} | ({"draft_tokens": history.num_forward_tokens} if history.num_forward_tokens else {})
    history.num_forward_tokens = 0
    history.counts.clear()
    return replace(tree, counts=tree.counts | counts) if counts else tree
