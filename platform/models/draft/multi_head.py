"""Heads that guess from one final state of the target. Head i guesses the token after a drafted path of i tokens.

Their products run on the back end and all else in numpy, which wakes no threads to compete with the kernels'.

What Medusa, Hydra and the MLP speculator share: guesses from the target's state that drew the last token.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from outrider.pipelines.speculative.drafter import DrafterContext, History, Needs, Sync
from outrider.pipelines.speculative.expander import Expander, forced_tokens, to_token_probs
from outrider.pipelines.speculative.tree import Node, TokenProbs
from outrider.platform.backends.loader import ModelPlan
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Int32Array, OutputSpec, Readout, Segment
from outrider.platform.kv_cache.allocator import KVCacheFull, KVSlotAllocator, SequenceKV
from outrider.platform.models.draft.head import DraftHead, LinearWeights
from outrider.platform.models.draft.layers import Floats, LinearLoader, rms_norm
from outrider.platform.models.draft.reduced_vocab import ReducedVocab
from outrider.platform.models.ops import Buffer


class MultiHeadModel(Model):
    reads_tokens = True  # whether a head reads the tokens of its path
    recurrent = False  # whether it starts from the row of the head before, in place of the target's state
    prefix: Model | None = None  # layers that the target's states go through first

    def __init__(
        self,
        target: Checkpoint,
        plan: ModelPlan,
        products: LinearLoader,
        scorers: Sequence[LinearWeights],
        token_ids: Sequence[int] | None = None,
    ) -> None:
        """Each head has a scorer, with an output for every token or for each of `token_ids`. They are loaded last."""
        self._scorers = [products.load(scorer, Buffer.LOGITS) for scorer in scorers]
        self._reduced = ReducedVocab(token_ids, target.vocab_size) if token_ids else None
        self._gains = target.read("model.norm.weight", target.config.hidden_size).float().numpy()
        self._epsilon = target.config.rms_norm_eps
        self.aux_layer, self.num_heads = target.num_layers, len(scorers)
        self.shared_lm_head = [
            self._scorers.index(scorer) for scorer in self._scorers
        ]  # the first head with each one's scorer

        self.vocab_size, self.max_model_len, self.num_kv_slots = (
            target.vocab_size,
            target.max_model_len,
            plan.num_kv_slots,
        )
        self.weight_bytes = products.weight_bytes + (self.prefix.weight_bytes if self.prefix else 0)
        self.slot_bytes = self.prefix.slot_bytes if self.prefix else 0
        self.description = self._scorers[0].model.description

    def final_states(self, outputs: Floats) -> Floats:
        """What the target's own head reads, from the outputs of its last layer."""
        return rms_norm(outputs, self._epsilon) * self._gains

    @abstractmethod
    def step(self, head: int, states: Floats, paths: Int32Array) -> Floats:
        """The rows that the head scores. A path is the token that its state drew, and then `head` drafted ones."""

    def score(self, head: int, rows: Floats, want: OutputSpec) -> Readout:
        if not self._reduced:
            return self._scorers[head].run(rows, want)
        return self._reduced.expand_output(want, self._scorers[head].run(rows, self._reduced.reduce_spec(want)))

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        """The first head's draws from a blank state, which cost what any step does."""
        paths = np.array([[s.tokens[row]] for s in segments for row in s.output_spec.rows], np.int32)
        rows = self.step(0, np.ones((len(paths), len(self._gains)), np.float32), paths)
        draws = [draw for segment in segments for draw in segment.output_spec.sampling]
        whole = self.score(0, rows, replace(segments[0].output_spec, rows=range(len(rows)), sampling=draws))
        ends = accumulate((len(segment.output_spec.sampling) for segment in segments), initial=0)
        return [Readout(whole.tokens[a:b], whole.confidences[a:b]) for a, b in pairwise(ends)]

    def export_kv(self, slots: Int32Array) -> Tensor:
        return self.prefix.export_kv(slots) if self.prefix else torch.empty(len(slots), 0)

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        if self.prefix:
            self.prefix.import_kv(slots, entries)


_CHUNK = 256
_FREE_ROWS = 8  # that a scorer takes in about the time of one

_Path = tuple[int, ...]
_Place = tuple[History, _Path]


class MultiHead(DraftHead):
    def guesser(self, resources: DrafterContext) -> Expander:
        assert isinstance(resources.draft_model, MultiHeadModel)
        return MultiHeadExpander(resources.draft_model)

    def _weigh(self, held: Iterable[torch.Tensor], first_step: Iterable[torch.Tensor]) -> None:
        self.weight_bytes = sum({tensor.data_ptr(): tensor.nbytes for tensor in held}.values())
        self.flops_per_token = 2.0 * sum(matrix.numel() for matrix in first_step)


@dataclass(eq=False)
class _Lane:
    span: SequenceKV  # of the prefix layers
    unread: Floats  # the target's states that have yet to go through them
    heard: int = 0  # the position after the newest state
    state: Floats | None = None
    rows: dict[_Path, Floats] = field(default_factory=dict)  # these two last for a round
    guesses: dict[tuple[_Path, int], TokenProbs] = field(default_factory=dict)


class MultiHeadExpander(Expander):
    def __init__(self, model: MultiHeadModel) -> None:
        self.needs = Needs(anchors=(model.aux_layer,), whole_prompt=bool(model.prefix))
        self.level_by_level = any(model.shared_lm_head)  # one pass of a shared scorer serves every depth
        self.table, self._model = KVSlotAllocator(model.num_kv_slots), model
        self._lanes: dict[History, _Lane] = {}

    def observe(self, history: History, sync: Sync) -> None:
        for _, start, outputs in (states for states in sync.states if states.layer == self._model.aux_layer):
            if history not in self._lanes:
                self._lanes[history] = _Lane(SequenceKV(self.table), outputs[:0])
            lane = self._lanes[history]
            if not self._model.prefix:
                lane.state = self._model.final_states(outputs[-1])
            else:  # a call that failed is made again, with the same states
                lane.unread = np.concatenate((lane.unread, self._model.final_states(outputs[lane.heard - start :])))
            lane.heard, lane.rows, lane.guesses = max(lane.heard, start + len(outputs)), {}, {}

    def num_pending_tokens(self, history: History) -> int:
        return max(1, len(self._lanes[history].unread)) if history in self._lanes else 1

    def prefill(self, history: History) -> None:
        self._read([history] if history in self._lanes else [])

    def expand(self, frontiers: dict[History, list[Node]], choices: int) -> dict[Node, TokenProbs]:
        lanes, forced = self._lanes, forced_tokens(frontiers)
        current = [h for h in frontiers if h in lanes and lanes[h].heard == len(h.tokens) - 1]
        self._read(current)
        places = {
            node: (history, (0,) * node.depth if self._is_blind(history) else node.path)
            for history in current
            for node in frontiers[history]
            if not len(lanes[history].unread) and node.depth < self._model.num_heads and node not in forced
        }
        batches: dict[int, list[_Place]] = defaultdict(list)
        for history, path in dict.fromkeys(places.values()):
            if (path, choices) not in lanes[history].guesses:
                batches[self._model.shared_lm_head[len(path)]].append((history, path))
        for head, batch in batches.items():
            self._score(head, self._filled(head, batch), choices)
        return forced | {node: lanes[history].guesses[path, choices] for node, (history, path) in places.items()}

    def forget(self, history: History, finished: bool = False) -> None:
        if lane := self._lanes.pop(history, None):
            lane.span.truncate(0)

    def _is_blind(self, history: History) -> bool:
        """Whether all the nodes of a level get the same guesses, so that any path of that length stands for them."""
        return not (self._model.reads_tokens or history.sampler.grammar or history.sampler.params.has_penalties)

    def _filled(self, head: int, batch: list[_Place]) -> list[_Place]:
        """With deeper levels that need no tokens and the same scorer, since reading it is most of a step's cost."""
        deeper = [
            (history, (0,) * depth)
            for depth, twin in enumerate(self._model.shared_lm_head)
            for history, path in batch
            if twin == head and not path and 0 < depth < history.max_depth and self._is_blind(history)
        ]
        return list(dict.fromkeys(batch + deeper))[: max(len(batch), _FREE_ROWS)]

    def _score(self, head: int, places: list[_Place], choices: int) -> None:
        draws = [history.sampler.metadata(history.tokens, path) for history, path in places]
        readout = self._model.score(head, self._rows(places), OutputSpec(range(len(places)), draws, choices))
        for (history, path), tokens, confidences in zip(places, readout.tokens, readout.confidences, strict=True):
            self._lanes[history].guesses[path, choices] = to_token_probs(tokens, confidences)
            history.num_forward_tokens += 1

    def _rows(self, places: list[_Place]) -> Floats:
        """What is scored at each. Those that are new take one step for each depth, after any that they start from."""
        lanes, levels = self._lanes, defaultdict(list)
        for history, path in dict.fromkeys(places):
            if path not in lanes[history].rows:
                levels[len(path)].append((history, path))
        for depth, level in sorted(levels.items()):
            if self._model.recurrent and depth:
                states = self._rows([(history, path[:-1]) for history, path in level])
            else:
                states = np.array([lanes[history].state for history, _ in level])
            paths = np.array([(history.tokens[-1], *path) for history, path in level], np.int32)
            for (history, path), row in zip(level, self._model.step(depth, states, paths), strict=True):
                lanes[history].rows[path] = row
        return np.stack([lanes[history].rows[path] for history, path in places])

    def _read(self, histories: list[History]) -> None:
        """Takes their unread states through the prefix layers, as far as there is room in the cache."""
        lanes = [self._lanes[history] for history in histories]
        while self._model.prefix and (segments := _chunks(lanes)):
            readouts = self._model.prefix.run(list(segments.values()))
            for (lane, segment), readout in zip(segments.items(), readouts, strict=True):
                assert readout.hidden_states is not None
                lane.span.keep(segment.slots)
                lane.unread, lane.state = lane.unread[len(segment) :], readout.hidden_states.numpy(force=True)[0]


def _chunks(lanes: list[_Lane]) -> dict[_Lane, Segment]:
    segments = {}
    for lane in lanes:
        if count := min(len(lane.unread), _CHUNK):
            with suppress(KVCacheFull):
                span, inputs = lane.span, torch.from_numpy(lane.unread[:count])
                positions, want = range(len(span), len(span) + count), OutputSpec([count - 1], hidden_states=True)
                segments[lane] = Segment(
                    [0] * count, positions, span.allocate(count), span.slots, want, input_hidden_states=inputs
                )
    return segments
