"""A pipeline module as a drafter: one guess a cycle, from whatever the stages have computed so far."""

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from outrider.pipelines.speculative.drafter import Drafter, History, Needs, Sync
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.core.segments import OutputSpec, Segment
from outrider.platform.kv_cache.allocator import KVSlotAllocator, SequenceKV
from outrider.platform.models.draft.spd import KnownStates, SpdModel

_CHUNK = 256


class SpdDrafter(Drafter):
    def __init__(self, module: SpdModel, vocabulary: int) -> None:
        super().__init__()
        self.expander, self.needs = _Rows(module, vocabulary), Needs(module.aux_layers[1:])

    def observe(self, history: History, sync: Sync) -> None:
        self.expander.follow(history, sync)

    def draft(self, histories: list[History]) -> list[Tree]:
        guesses = self.expander.guess([history for history in histories if history.max_depth])
        return [Tree.chain([guesses[history]]) if history in guesses else Tree() for history in histories]

    def forget(self, history: History, finished: bool) -> None:
        self.expander.forget(history)


@dataclass
class _Lane:
    """A sequence's cached rows, and the states from which those that are not final yet are made."""

    span: SequenceKV
    tokens: list[int] = field(default_factory=list)  # the committed ones, then those in the pipe
    levels: list[int] = field(default_factory=list)  # of each cached row
    final: int = 0  # the rows before this will not change
    states: dict[int, dict[int, NDArray[np.float32]]] = field(default_factory=dict)  # by position, then layer

    def crop(self, length: int) -> None:
        self.span.truncate(length)
        del self.levels[length:]
        self.final = min(self.final, length)

    def keep_states(self, start: int, stop: int) -> None:
        self.states = {position: known for position, known in self.states.items() if start <= position < stop}


class _Rows:
    """Keeps the module's cache in step with each sequence, and runs the rows that are new or have changed level."""

    def __init__(self, module: SpdModel, vocabulary: int) -> None:
        self.table = KVSlotAllocator(module.num_kv_slots)
        self._module, self._vocabulary = module, vocabulary
        self._lanes: dict[History, _Lane] = {}
        # The highest level allowed at each distance from the newest token; the last holds from there on. A module that
        # never saw a refill in training gets the levels of a full pipe, even where more is known.
        finished = accumulate(module.stage_layers, initial=0)
        by_distance = [bisect_right(module.aux_layers, layers) - 1 for layers in finished]
        self._caps = [0, by_distance[-1]] if module.use_deepest else by_distance

    def follow(self, history: History, sync: Sync) -> None:
        """Drops what was computed from tokens that have been flushed, and then takes in the new states."""
        if history not in self._lanes:
            self._lanes[history] = _Lane(SequenceKV(self.table))
        lane, tokens = self._lanes[history], [*history.tokens, *history.unverified_tokens]
        newest = len(tokens) - 1
        shared = max(0, min(len(lane.tokens), newest))
        same = next((p for p in range(sync.keep_length, shared) if lane.tokens[p] != tokens[p]), shared)
        lane.tokens = tokens
        lane.crop(same)
        lane.keep_states(0, same)
        for layer, start, rows in sync.states:
            for position in range(max(start, lane.final), min(start + len(rows), newest)):
                lane.states.setdefault(position, {})[layer] = rows[position - start]

    def guess(self, histories: list[History]) -> dict[History, int]:
        """One pass for all. A sequence that does not fit gets no guess."""
        work = {history: rows for history in histories if (rows := self._prepare(history))}
        if not work:
            return {}
        guesses = {}
        for history, tokens in zip(work, self._run(work), strict=True):
            lane = self._lanes[history]
            # A token has left the pipe once its successor is committed, and no flush undercuts the committed text.
            lane.final = max(lane.final, len(history.tokens) + 1 - len(self._caps))
            lane.keep_states(lane.final, len(lane.tokens))
            if tokens[0] >= 0:
                guesses[history] = tokens[0]
        return guesses

    def forget(self, history: History) -> None:
        if lane := self._lanes.pop(history, None):
            lane.crop(0)

    def _prepare(self, history: History) -> tuple[Segment, list[KnownStates]] | None:
        """The rows to run, after reading any long backlog in passes of its own."""
        lane = self._lanes[history]
        length = len(lane.tokens)
        if length > self._module.max_model_len or length - len(lane.span) > self.table.num_free:
            return None
        known = {position: self._known(lane, position) for position in range(lane.final, length)}
        cached = min(len(lane.levels), length - 1)
        lane.crop(next((p for p in range(lane.final, cached) if lane.levels[p] != len(known[p])), cached))
        while True:
            start, stop = len(lane.span), min(len(lane.span) + _CHUNK, length)
            slots, states = lane.span.allocate(stop - start), [known[position] for position in range(start, stop)]
            segment = Segment(lane.tokens[start:stop], range(start, stop), slots, lane.span.slots)
            history.num_forward_tokens += len(slots)
            if stop == length:
                draw = history.sampler.metadata(history.tokens, history.unverified_tokens)
                return replace(
                    segment, output_spec=OutputSpec([len(slots) - 1], [draw], vocab_size=self._vocabulary)
                ), states
            self._run({history: (segment, states)})

    def _known(self, lane: _Lane, position: int) -> KnownStates:
        """The position's states, up to the first anchor that is missing or beyond its cap."""
        cap = self._caps[min(len(lane.tokens) - 1 - position, len(self._caps) - 1)]
        states, known = lane.states.get(position, {}), []
        for anchor in self._module.aux_layers[1 : cap + 1]:
            if anchor not in states:
                break
            known.append(states[anchor])
        return known

    def _run(self, work: dict[History, tuple[Segment, list[KnownStates]]]) -> list[list[int]]:
        """Each segment's ranked tokens. Rows are kept only once they are written, so a failed pass leaves no trace."""
        segments = [segment for segment, _ in work.values()]
        tokens = [token for segment in segments for token in segment.tokens]
        rows = self._module.rows(tokens, [known for _, states in work.values() for known in states])
        parts = rows.split([len(segment) for segment in segments])
        readouts = self._module.run(
            [replace(s, input_hidden_states=part) for s, part in zip(segments, parts, strict=True)]
        )
        for history, (segment, states) in work.items():
            self._lanes[history].span.keep(segment.slots)
            self._lanes[history].levels += map(len, states)
        return [readout.tokens[0] if readout.tokens else [] for readout in readouts]
