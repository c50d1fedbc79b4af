"""A small model as a source of guesses: it runs nodes of a growing tree, and keeps its cache in step."""

from dataclasses import dataclass, field

import numpy as np

from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.tree import Node
from outrider.platform.cache import CacheFull, SlotTable, Span
from outrider.platform.model import Model
from outrider.platform.segments import Segment, Want, tree_mask

Guesses = dict[int, float]  # a node's likeliest successors under the shared noise, best first, with confidences

_CHUNK = 256
_RIDE_ALONG = 24  # a backlog up to this long joins the round's first pass instead of taking its own


@dataclass
class _Lane:
    """A sequence's cache, and the rows run this round: the backlog up to the root, then nodes."""

    span: Span
    root: Node | None = None
    length: int = 0  # of the sequence when the root was run
    slots: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    rows: dict[Node, int] = field(default_factory=dict)

    def settle(self, tokens: list[int]) -> None:
        """Keeps the rows that the committed text went through. The last token stays out, to be the next root."""
        kept = []
        if self.root:
            path = [self.rows[node] for node in self.root.follow(tokens[self.length :]) if node in self.rows]
            kept = [self.slots[row] for row in (*range(self.rows[self.root] + 1), *path)]
        self.span.keep(kept[: len(tokens) - 1 - len(self.span)])
        self.root, self.slots, self.parents, self.rows = None, [], [], {}


class DraftModel:
    def __init__(self, model: Model, vocabulary: int) -> None:
        self.table = SlotTable(model.capacity)
        self._model, self._vocabulary = model, vocabulary
        self._lanes: dict[History, _Lane] = {}

    def backlog(self, history: History) -> int:
        """Starts a round for the sequence. Returns how many tokens it must read, the root included."""
        if history not in self._lanes:
            self._lanes[history] = _Lane(Span(self.table))
            self._lanes[history].span.reuse(history.tokens[:-1])
        lane = self._lanes[history]
        lane.settle(history.tokens)
        return len(history.tokens) - len(lane.span)

    def expand(self, frontiers: dict[History, list[Node]], choices: int) -> dict[Node, Guesses]:
        """One pass over nodes whose parents were run before them. A sequence that does not fit gets no guesses."""
        segments = {}
        for history, nodes in frontiers.items():
            if len(history.tokens) + max(node.depth for node in nodes) <= self._model.window:
                try:
                    segments[history] = self._segment(history, nodes, choices)
                except CacheFull:
                    continue
        try:
            readouts = self._model.run(list(segments.values())) if segments else []
        except Exception:
            for history in segments:
                self._lanes[history].root = None  # its rows were not written, so none may be kept
            raise
        guesses = {}
        for history, readout in zip(segments, readouts, strict=True):
            for node, tokens, confidences in zip(frontiers[history], readout.tokens, readout.confidences, strict=True):
                guesses[node] = {t: min(c, 1.0) for t, c in zip(tokens, confidences, strict=True) if t >= 0 and c > 0}
        return guesses

    def forget(self, history: History) -> None:
        if lane := self._lanes.pop(history, None):
            lane.settle(history.tokens)
            lane.span.seal(history.tokens)
            lane.span.crop(0)

    def _segment(self, history: History, nodes: list[Node], choices: int) -> Segment:
        tokens, backlog = history.tokens, []
        if nodes[0].parent is None:
            if self.backlog(history) + len(nodes) > self.table.available:
                raise CacheFull
            backlog = self._read_backlog(history)
        lane = self._lanes[history]
        context = np.array(lane.slots, np.int32)
        slots = lane.span.reserve(len(backlog) + len(nodes))
        lane.slots += slots.tolist()
        lane.parents += range(-1, len(backlog) - 1)
        for node in nodes:
            lane.rows[node] = len(lane.parents)
            lane.parents.append(lane.rows[node.parent] if node.parent else len(backlog) - 1)
        if nodes[0].parent is None:
            lane.root, lane.length = nodes[0], len(tokens)

        draws = [history.sampler.draw(tokens, node.path) for node in nodes]
        root = len(tokens) - 1
        return Segment(
            tokens=self._known([*backlog, *(node.token for node in nodes)]),
            positions=[*range(root - len(backlog), root), *(root + node.depth for node in nodes)],
            slots=slots,
            context=np.concatenate((lane.span.slots, context)),
            want=Want(range(len(backlog), len(slots)), draws, choices, vocabulary=self._vocabulary),
            sees=tree_mask(lane.parents)[-len(slots) :],
        )

    def _read_backlog(self, history: History) -> list[int]:
        """Prefills a long backlog. Returns what is left of it before the root."""
        span, tokens = self._lanes[history].span, history.tokens
        while len(tokens) - len(span) > _RIDE_ALONG:
            rows = range(len(span), min(len(span) + _CHUNK, len(tokens) - 1))
            slots = span.reserve(len(rows))
            self._model.run([Segment(self._known(tokens[rows.start : rows.stop]), rows, slots, span.slots)])
            span.keep(slots)
            span.seal(tokens)
        return tokens[len(span) : -1]

    def _known(self, tokens: list[int]) -> list[int]:
        """A target with a larger table can emit ids that this model lacks. Any stand-in only costs acceptance."""
        return [token if token < self._model.vocabulary else 0 for token in tokens]
