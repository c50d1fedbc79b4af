"""The drafter of speculative pipeline decoding (SPD), whose module is in `platform/models/draft/spd.py`.

It drafts one token in each cycle of the pipeline, from the hidden states that the stages have computed so far. A
position's level is how many of those the module sees. When a level changes, that KV entry is computed again.
"""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate

import numpy as np

from outrider.pipelines.speculative.draft_sampling import TOP_TOKENS, DraftSampler
from outrider.pipelines.speculative.drafter import Drafter, History, Needs, Sync
from outrider.pipelines.speculative.drafters.kv_cache import PREFILL_CHUNK, DraftKVCache, DraftKVState
from outrider.pipelines.speculative.expander import to_token_probs
from outrider.pipelines.speculative.tree import Node, Tree
from outrider.platform.core.segments import OutputSpec, Readout, Segment
from outrider.platform.models.draft.spd import KnownStates, SpdModel

_MISSING = np.empty(0, np.float32)  # stands for a hidden state that was never sent

_Work = tuple[Segment, list[KnownStates]]


class SpdDrafter(Drafter):
    """The KV entries before a request's `first_position` are final. Those from there on may change level."""

    def __init__(self, module: SpdModel, vocab_size: int, sampler: DraftSampler = TOP_TOKENS) -> None:
        self.kv_cache = DraftKVCache[None](module.num_kv_slots, Needs(anchors=module.aux_layers[1:]))
        super().__init__(self.kv_cache)
        self._module, self._vocab_size, self._sampler = module, vocab_size, sampler
        self._tokens: dict[History, list[int]] = self.per_request()  # the committed tokens, then those in the pipeline
        self._levels: dict[History, list[int]] = self.per_request(list)  # the level of each computed position
        # The highest level at each distance from the newest token; the last entry holds for all greater distances.
        # A module that saw no refill in training gets the levels of a full pipeline, even where more is known.
        finished_layers = accumulate(module.stage_layers, initial=0)
        by_distance = [bisect_right(module.aux_layers, layers) - 1 for layers in finished_layers]
        self._max_levels = [0, by_distance[-1]] if module.use_deepest else by_distance

    def observe(self, history: History, sync: Sync) -> None:
        """Drops whatever was computed from tokens that the pipeline has flushed, and then adds the hidden states."""
        state, old = self.kv_cache[history], self._tokens.get(history, [])
        tokens = self._tokens[history] = [*history.tokens, *history.unverified_tokens]
        newest = len(tokens) - 1
        shared = max(0, min(len(old), newest))
        unchanged = next((p for p in range(sync.keep_length, shared) if old[p] != tokens[p]), shared)
        state.truncate(unchanged)
        for known in state.hidden_states.values():
            del known[unchanged - state.first_position :]
        for layer, start, rows in sync.states:
            if start < newest and layer in state.hidden_states:
                known = state.hidden_states[layer]
                known += [_MISSING] * (start - state.first_position - len(known))
                state.add_hidden_states(layer, start, rows[: newest - start])

    def draft(self, histories: list[History]) -> list[Tree]:
        trees = {history: Tree() for history in histories}
        work = {history: inputs for history in histories if history.max_depth and (inputs := self._prepare(history))}
        for history, readout in zip(work, self._forward(work) if work else (), strict=True):
            # A token has left the pipeline once the next one is committed, and a flush spares the committed tokens.
            self.kv_cache[history].discard_hidden_states(len(history.tokens) + 1 - len(self._max_levels))
            if readout.tokens[0][0] >= 0:
                root, probs = Node(history.tokens[-1]), to_token_probs(readout.tokens[0], readout.confidences[0])
                tip = [root, *root.add_path(history.unverified_tokens)][-1]
                self._sampler.add_children(history, tip, probs, 1)
                trees[history] = self._sampler.to_tree(tip, list(tip.children.values()))
        return list(trees.values())

    def _prepare(self, history: History) -> _Work | None:
        """Returns the positions to compute, after prefilling all but the last chunk, or None if they do not fit."""
        state, tokens, levels = self.kv_cache[history], self._tokens[history], self._levels[history]
        length, first = len(tokens), state.first_position
        num_free = self.kv_cache.allocator.num_free
        if length > self._module.max_model_len or length - state.kv.num_computed_tokens > num_free:
            return None
        known = {position: self._known_states(state, position, length) for position in range(first, length)}
        cached = min(state.kv.num_computed_tokens, length - 1)
        state.truncate(next((p for p in range(first, cached) if levels[p] != len(known[p])), cached))
        while True:
            segment = state.next_segment(tokens[state.kv.num_computed_tokens :][:PREFILL_CHUNK])
            history.num_forward_tokens += len(segment)
            inputs = [known[position] for position in segment.positions]
            if segment.positions[-1] == length - 1:
                sampling = history.sampler.metadata(history.tokens, history.unverified_tokens)
                if self._sampler.samples:
                    sampling = replace(sampling, temperature=0.0)
                spec = OutputSpec([len(segment) - 1], [sampling], self._sampler.top_k(1), vocab_size=self._vocab_size)
                return replace(segment, output_spec=spec), inputs
            self._forward({history: (segment, inputs)})

    def _known_states(self, state: DraftKVState[None], position: int, length: int) -> KnownStates:
        """Returns the position's hidden states, up to the first that is missing or above its highest level."""
        max_level = self._max_levels[min(length - 1 - position, len(self._max_levels) - 1)]
        offset, known = position - state.first_position, []
        for layer in self._module.aux_layers[1 : max_level + 1]:
            if offset >= len(rows := state.hidden_states[layer]) or rows[offset] is _MISSING:
                break
            known.append(rows[offset])
        return known

    def _forward(self, work: dict[History, _Work]) -> list[Readout]:
        """Slots are kept only once they have been written, so a forward pass that fails leaves nothing behind."""
        segments = [segment for segment, _ in work.values()]
        tokens = [token for segment in segments for token in segment.tokens]
        rows = self._module.rows(tokens, [known for _, inputs in work.values() for known in inputs])
        parts = zip(segments, rows.split([len(segment) for segment in segments]), strict=True)
        readouts = self._module.run([replace(segment, input_hidden_states=part) for segment, part in parts])
        for history, (segment, inputs) in work.items():
            self.kv_cache[history].kv.keep(segment.slots)
            self._levels[history][segment.positions[0] :] = map(len, inputs)
        return readouts
