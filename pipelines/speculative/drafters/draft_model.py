"""A small model as a source of guesses: it runs nodes of a growing tree, and keeps its cache in step."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from outrider.pipelines.speculative.drafter import DrafterContext, History
from outrider.pipelines.speculative.expander import Expander, forced_tokens, to_token_probs
from outrider.pipelines.speculative.tree import Node, TokenProbs
from outrider.platform.core.model import Model
from outrider.platform.core.segments import (
    DeviceChain,
    Int32Array,
    Mask,
    OutputSpec,
    PendingTokens,
    Readout,
    SamplingMetadata,
    Segment,
)
from outrider.platform.kv_cache.allocator import KVCacheFull, KVSlotAllocator, SequenceKV
from outrider.platform.kv_cache.isolation import ANONYMOUS_NAMESPACE

_CHUNK = 256
_RIDE_ALONG = 24  # a backlog up to this long joins the round's first pass instead of taking its own


@dataclass
class _Lane:
    """A sequence's cache: committed tokens up to the root, and the nodes of its tree that have been run."""

    span: SequenceKV
    root: Node | None = None
    length: int = 0  # of the sequence whose last token is the root
    slots: dict[Node, int] = field(default_factory=dict)  # parents first
    rolled: tuple[PendingTokens, Int32Array] | None = (
        None  # a chain beneath the root that has no nodes yet, and its slots
    )

    def settle(self, tokens: list[int], root: Node | None = None) -> None:
        """Keeps the rows that the committed text went through, and those of the old tree that are under `root`."""
        if self.root and self.rolled:
            (drafted, slots), self.rolled = self.rolled, None
            self.slots |= zip(self.root.add_path(drafted[:-1]), slots.tolist(), strict=True)
        path = [self.root, *self.root.match_path(tokens[self.length :])] if self.root else []
        kept = [self.slots[node] for node in path if node in self.slots][: len(tokens) - 1 - len(self.span)]
        heirs = [root, *root.descendants()] if root else []
        self.root, self.length = root, len(tokens)
        self.slots = {node: self.slots[node] for node in heirs if node in self.slots}
        self.span.keep(kept, speculative=self.slots.values())

    def spoil(self, length: int) -> None:
        """After a pass that failed, and so wrote nothing from `length` on."""
        self.root, self.slots, self.rolled = None, {}, None
        self.span.truncate(length)


class DraftModelExpander(Expander):
    return_hidden_states = False  # whether a node that is expanded is given its `state`

    def __init__(self, model: Model, vocabulary: int) -> None:
        self.table = KVSlotAllocator(model.num_kv_slots)
        self._model, self._vocabulary = model, vocabulary
        self._lanes: dict[History, _Lane] = {}

    @property
    def num_free_slots(self) -> int:
        return self.table.num_free

    def num_pending_tokens(self, history: History) -> int:
        lane = self._lane(history)
        lane.settle(history.tokens)
        return len(history.tokens) - len(lane.span)

    def prefill(self, history: History) -> None:
        if len(history.tokens) < self._model.max_model_len:
            with suppress(KVCacheFull):
                self._read_backlog(history, history.read_to)

    def expand(self, frontiers: dict[History, list[Node]], choices: int) -> dict[Node, TokenProbs]:
        """One pass over the nodes, parents first, and any ancestors not yet run. What does not fit gets no guesses."""
        segments, guesses = {}, self._forced(frontiers)
        if guesses:  # their rows are run only with a later node's
            frontiers = {h: rest for h, nodes in frontiers.items() if (rest := [n for n in nodes if n not in guesses])}
        for history, nodes in frontiers.items():
            if len(history.tokens) + max(node.depth for node in nodes) <= self._model.max_model_len:
                with suppress(KVCacheFull):
                    segments[history] = self._segment(history, nodes, choices)
        with self._writing(segments):
            readouts = self._run(list(segments.values())) if segments else []
        for history, readout in zip(segments, readouts, strict=True):
            for node, tokens, confidences in zip(frontiers[history], readout.tokens, readout.confidences, strict=True):
                guesses[node] = to_token_probs(tokens, confidences)
            if readout.hidden_states is not None:
                for node, state in zip(frontiers[history], readout.hidden_states.numpy(force=True), strict=True):
                    node.hidden_state = state
        return guesses

    def can_roll_out(self, history: History) -> bool:
        """Penalties and grammars are worked out on the host, from the tokens drafted so far."""
        sampler = history.sampler
        return self._model.rolls_out and not (sampler.grammar or sampler.params.has_penalties)

    def roll_out(self, lengths: dict[History, int]) -> dict[History, PendingTokens]:
        """A chain after each one's last token, all in one call. What does not fit is cut short, or left out."""
        rollouts = {}
        for history, length in lengths.items():
            tokens = history.tokens
            if (further := min(length - 1, self._model.max_model_len - len(tokens))) >= 0:
                with suppress(KVCacheFull):
                    segment = self._segment(history, [Node(tokens[-1])], 1)
                    slots = self._lanes[history].span.allocate(min(further, self.table.num_free))
                    history.num_forward_tokens += len(slots)
                    draws = [history.sampler.metadata(tokens, [0] * depth) for depth in range(1, len(slots) + 1)]
                    rollouts[history] = DeviceChain(segment, slots, draws)
        with self._writing({history: rollout.segment for history, rollout in rollouts.items()}):
            chains = dict(
                zip(rollouts, self._model.launch_chains(list(rollouts.values())) if rollouts else [], strict=True)
            )
        for history, drafted in chains.items():
            self._lanes[history].rolled = drafted, rollouts[history].slots
        return chains

    def forget(self, history: History, finished: bool = False) -> None:
        if lane := self._lanes.pop(history, None):
            lane.settle(history.tokens)
            lane.span.cache_prefix(history.tokens)
            lane.span.truncate(0)

    def rewrite(self, history: History, tokens: list[int]) -> None:
        """Gives it other tokens, which need not extend those that it has."""
        old = history.tokens
        if tokens[: len(old)] != old and (lane := self._lanes.get(history)):
            shared = next((i for i, (a, b) in enumerate(zip(old, tokens, strict=False)) if a != b), len(tokens))
            lane.spoil(max(0, min(shared, len(tokens) - 1)))
        history.tokens = tokens

    def _forced(self, frontiers: dict[History, list[Node]]) -> dict[Node, TokenProbs]:
        return forced_tokens(frontiers)

    def _run(self, segments: list[Segment]) -> list[Readout]:
        return self._model.run(segments)

    def _draw(self, history: History, node: Node) -> SamplingMetadata:
        return history.sampler.metadata(history.tokens, node.path)

    @contextmanager
    def _writing(self, segments: dict[History, Segment]) -> Iterator[None]:
        try:
            yield
        except Exception:
            for history, segment in segments.items():
                self._lanes[history].spoil(min(segment.positions))
            raise

    def _lane(self, history: History) -> _Lane:
        if history not in self._lanes:
            kind = ANONYMOUS_NAMESPACE if history.block_hashes else history.sampler.params.cache_namespace
            self._lanes[history] = _Lane(SequenceKV(self.table, kind, history.block_hashes))
            self._lanes[history].span.reuse_prefix(history.tokens[:-1])
        return self._lanes[history]

    def _segment(self, history: History, nodes: list[Node], choices: int) -> Segment:
        tokens, lane, lineages = history.tokens, self._lane(history), [_lineage(node) for node in nodes]
        if lineages[0][0] is not lane.root:
            lane.settle(tokens, lineages[0][0])
        rows = {n: line[: n.depth + 1] for line in lineages for n in line if n not in lane.slots}
        if len(tokens) - 1 - len(lane.span) + len(rows) > self.table.num_free:
            raise KVCacheFull
        backlog = self._read_backlog(history)
        context = np.concatenate((lane.span.slots, np.fromiter(lane.slots.values(), np.int32)))
        slots = lane.span.allocate(len(backlog) + len(rows))
        history.num_forward_tokens += len(slots)
        lane.slots |= zip(rows, slots[len(backlog) :].tolist(), strict=True)
        if backlog:
            lane.span.keep(slots[: len(backlog)], speculative=lane.slots.values())

        draws = [self._draw(history, node) for node in nodes]
        places, root = {node: row for row, node in enumerate(rows, len(backlog))}, len(tokens) - 1
        wanted = [places[node] for node in nodes]
        return Segment(
            tokens=self._known([*backlog, *(node.token for node in rows)]),
            positions=[*range(root - len(backlog), root), *(root + node.depth for node in rows)],
            slots=slots,
            context=context,
            output_spec=OutputSpec(
                wanted, draws, choices, vocab_size=self._vocabulary, hidden_states=self.return_hidden_states
            ),
            attention_mask=_mask(len(backlog), list(lane.slots), list(rows.values())),
        )

    def _read_backlog(self, history: History, stop: int | None = None) -> list[int]:
        """Prefills a long backlog, or its part before position `stop`. Returns what is left of it before the root."""
        span, tokens = self._lane(history).span, history.tokens
        stop = len(tokens) - 1 if stop is None else min(stop, len(tokens) - 1)
        while len(tokens) - len(span) > _RIDE_ALONG and len(span) < stop:
            rows = range(len(span), min(len(span) + _CHUNK, stop))
            slots = span.allocate(len(rows))
            self._model.run([Segment(self._known(tokens[rows.start : rows.stop]), rows, slots, span.slots)])
            history.num_forward_tokens += len(slots)
            span.keep(slots)
            span.cache_prefix(tokens)
        return tokens[len(span) : -1]

    def _known(self, tokens: list[int]) -> list[int]:
        """A target with a larger table can emit ids that this model lacks. Any stand-in only costs acceptance."""
        return [token if token < self._model.vocab_size else 0 for token in tokens]


def make_expander(resources: DrafterContext) -> Expander:
    """The decoder's `draft`, whether that is a model or a head."""
    assert resources.draft_model, "the method must declare that it needs a draft model"
    return (
        resources.head.guesser(resources)
        if resources.head
        else DraftModelExpander(resources.draft_model, resources.vocab_size)
    )


def _lineage(node: Node) -> list[Node]:
    """From the root down to the node."""
    line = [node]
    while line[-1].parent:
        line.append(line[-1].parent)
    return line[::-1]


def _mask(backlog: int, nodes: list[Node], lineages: list[list[Node]]) -> Mask:
    """The backlog is causal, and a node sees all of it and its own lineage. Only a root's pass has a backlog."""
    columns = {node: column for column, node in enumerate(nodes, backlog)}
    width = backlog + len(nodes)
    mask = np.zeros((backlog + len(lineages), width), bool)
    if backlog:
        mask[:, :backlog] = np.tri(len(mask), backlog, dtype=bool)
    mask.put([row * width + columns[node] for row, line in enumerate(lineages, backlog) for node in line], True)
    return mask
