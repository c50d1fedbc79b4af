"""Guesses from a head that feeds its own output state back.

A committed token's row is made from the target's true state, and is kept. A drafted token's is made from its parent's
output, and lasts one round even if the token is accepted.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from outrider.pipelines.speculative.drafter import History, Needs, Sync
from outrider.pipelines.speculative.expander import Expander, forced_tokens, to_token_probs
from outrider.pipelines.speculative.tree import Node, TokenProbs
from outrider.platform.core.segments import OutputSpec, Segment
from outrider.platform.kv_cache.allocator import KVSlotAllocator, SequenceKV
from outrider.platform.models.draft.autoregressive import AutoregressiveHeadModel, Rows

_CHUNK = 256
_RIDE_ALONG = 24  # a backlog up to this long joins the root's pass instead of taking its own


class _Row(NamedTuple):
    """Of a node that has been run."""

    guesses: TokenProbs
    output: Rows
    lineage: tuple[int, ...]  # where it and its ancestors, the root apart, are among the lane's `drafted`


@dataclass
class _Lane:
    span: SequenceKV
    taps: dict[int, list[Rows]]  # by layer: the target's states from position `start` on
    start: int = 0
    rows: dict[Node, _Row] = field(default_factory=dict)
    drafted: list[int] = field(default_factory=list)  # slots

    @property
    def known(self) -> int:
        """How many positions the target's states have come for."""
        return self.start + min(map(len, self.taps.values()))

    def restart(self, root: int) -> None:
        """Drops the last tree, and the rows from position `root` on."""
        self.span.truncate(root)
        self.rows, self.drafted = {}, []

    def keep(self, segment: Segment) -> None:
        """The last row's states stay, as it may be asked for again."""
        self.span.keep(segment.slots)
        spent, self.start = len(self.span) - 1 - self.start, len(self.span) - 1
        for states in self.taps.values():
            del states[:spent]


class EagleExpander(Expander):
    level_by_level = True

    def __init__(self, model: AutoregressiveHeadModel, vocabulary: int) -> None:
        self.needs, self.table = Needs(sorted(set(model.aux_layers))), KVSlotAllocator(model.num_kv_slots)
        self._model, self._vocabulary = model, vocabulary
        self._lanes: dict[History, _Lane] = {}

    @property
    def num_free_slots(self) -> int:
        return self.table.num_free

    def observe(self, history: History, sync: Sync) -> None:
        if history not in self._lanes:
            self._lanes[history] = _Lane(SequenceKV(self.table), {layer: [] for layer in self._model.aux_layers})
        lane = self._lanes[history]
        for layer, start, rows in sync.states:
            if (heard := lane.start + len(lane.taps[layer]) - start) >= 0:
                lane.taps[layer].extend(rows[heard:])

    def num_pending_tokens(self, history: History) -> int:
        lane = self._lanes[history]
        lane.restart(len(history.tokens) - 2)
        return len(history.tokens) - 1 - len(lane.span)

    def prefill(self, history: History) -> None:
        self._read_backlog(history, len(history.tokens) if history.read_to is None else history.read_to)

    def _read_backlog(self, history: History, stop: int) -> None:
        lane = self._lanes[history]
        stop = min(stop, lane.known, len(history.tokens) - 2, len(lane.span) + self.table.num_free)
        while stop - len(lane.span) > _RIDE_ALONG:
            segment = self._committed(history, min(stop, len(lane.span) + _CHUNK))
            self._model.forward([segment], self._fused({history: segment}))
            lane.keep(segment)

    def expand(self, frontiers: dict[History, list[Node]], choices: int) -> dict[Node, TokenProbs]:
        """A pass for each level that has not been run yet. A sequence that does not fit gets no guesses."""
        guesses = forced_tokens(frontiers)
        waiting = self._admit({h: [node for node in nodes if node not in guesses] for h, nodes in frontiers.items()})
        if roots := {h: nodes[:1] for h, nodes in waiting.items() if not nodes[0].parent}:
            self._run_roots(roots, choices)
        while level := {h: ready for h, nodes in waiting.items() if (ready := self._ready(h, nodes))}:
            self._run_level(level, choices)
        for history, nodes in frontiers.items():
            rows = self._lanes[history].rows
            guesses |= {node: rows[node].guesses for node in nodes if node in rows and node not in guesses}
        return guesses

    def forget(self, history: History, finished: bool = False) -> None:
        if lane := self._lanes.pop(history, None):
            lane.restart(0)

    def _admit(self, frontiers: dict[History, list[Node]]) -> dict[History, list[Node]]:
        """What must be run for each sequence that fits, parents first."""
        admitted, promised = {}, 0
        for history, nodes in frontiers.items():
            lane = self._lanes[history]
            if not (missing := _with_ancestors(nodes, lane.rows)) or lane.known < len(history.tokens) - 1:
                continue
            needed = len(missing) + (0 if missing[0].parent else self.num_pending_tokens(history) - 1)
            deepest = len(history.tokens) - 2 + max(node.depth for node in nodes)
            if promised + needed <= self.table.num_free and deepest < self._model.max_model_len:
                admitted[history], promised = missing, promised + needed
        return admitted

    def _ready(self, history: History, nodes: list[Node]) -> list[Node]:
        rows = self._lanes[history].rows
        return [node for node in nodes if node.parent in rows and node not in rows]

    def _run_roots(self, roots: dict[History, list[Node]], choices: int) -> None:
        segments = {}
        for history, nodes in roots.items():
            self._read_backlog(history, len(history.tokens))
            segment = self._committed(history, len(history.tokens) - 1)
            segments[history] = replace(segment, output_spec=self._want(history, nodes, len(segment), choices))
        results = self._model.forward(list(segments.values()), self._fused(segments))
        for (history, [root]), (readout, outputs) in zip(roots.items(), results, strict=True):
            lane = self._lanes[history]
            lane.keep(segments[history])
            lane.rows[root] = _Row(to_token_probs(readout.tokens[0], readout.confidences[0]), outputs[0], ())

    def _run_level(self, level: dict[History, list[Node]], choices: int) -> None:
        segments, lineages, states = [], {}, []
        for history, nodes in level.items():
            lane, root = self._lanes[history], len(history.tokens) - 2
            sees = np.zeros((len(nodes), len(lane.drafted) + len(nodes)), bool)
            for row, node in enumerate(nodes):
                assert node.parent
                parent = lane.rows[node.parent]
                lineages[node] = (*parent.lineage, len(lane.drafted) + row)
                sees[row].put(lineages[node], True)
                states.append(parent.output)
            tokens, positions = [node.token for node in nodes], [root + node.depth for node in nodes]
            context = np.concatenate((lane.span.slots, np.array(lane.drafted, np.int32)))
            want = self._want(history, nodes, len(nodes), choices)
            segments.append(Segment(tokens, positions, lane.span.allocate(len(nodes)), context, want, sees))
            history.num_forward_tokens += len(nodes)
        results = self._model.forward(segments, np.array(states))
        for (history, nodes), segment, (readout, outputs) in zip(level.items(), segments, results, strict=True):
            lane = self._lanes[history]
            lane.drafted += segment.slots.tolist()
            for node, tokens, sureness, output in zip(nodes, readout.tokens, readout.confidences, outputs, strict=True):
                lane.rows[node] = _Row(to_token_probs(tokens, sureness), output, lineages[node])

    def _committed(self, history: History, stop: int) -> Segment:
        """The rows that follow those in the cache, up to that position."""
        span = self._lanes[history].span
        start = len(span)
        history.num_forward_tokens += stop - start
        return Segment(
            history.tokens[start + 1 : stop + 1], range(start, stop), span.allocate(stop - start), span.slots
        )

    def _fused(self, segments: dict[History, Segment]) -> Rows:
        taps = []
        for history, segment in segments.items():
            lane = self._lanes[history]
            first = len(lane.span) - lane.start
            taps.append(np.hstack([lane.taps[layer][first : first + len(segment)] for layer in self._model.aux_layers]))
        return self._model.fuse(np.concatenate(taps))

    def _want(self, history: History, nodes: list[Node], rows: int, choices: int) -> OutputSpec:
        """The nodes are the last of a segment's rows."""
        draws = [history.sampler.metadata(history.tokens, node.path) for node in nodes]
        return OutputSpec(range(rows - len(nodes), rows), draws, choices, vocab_size=self._vocabulary)


def _with_ancestors(nodes: Iterable[Node], done: dict[Node, _Row]) -> list[Node]:
    """Those that are not done, parents first."""
    missing: dict[Node, None] = {}
    for node in nodes:
        ancestor: Node | None = node
        while ancestor and ancestor not in done and ancestor not in missing:
            missing[ancestor], ancestor = None, ancestor.parent
    return sorted(missing, key=lambda node: node.depth)
