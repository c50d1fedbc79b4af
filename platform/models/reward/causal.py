"""Causal reward models, through the model operation and its prefix cache."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from outrider.platform.backends.loader import ModelPlan, load_model, load_program, weight_format
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.segments import OutputSpec, Readout, Segment
from outrider.platform.kv_cache.allocator import KVCacheFull, KVSlotAllocator, SequenceKV
from outrider.platform.models.builder import decoder_program
from outrider.platform.models.predictors.base import mlp_forward
from outrider.platform.models.reward.formats import RewardModelSpec
from outrider.platform.models.reward.model_scorer import EncodedInput, ModelScorer
from outrider.platform.models.reward.process import RewardTokens
from outrider.platform.models.reward.scorer import ScorerOutput
from outrider.platform.profiling.flops import flops_per_token


@dataclass(frozen=True)
class _AllocatedInput:
    """An input with a slot for every token. Those from `start` on are its own to compute."""

    marked: RewardTokens
    span: SequenceKV
    start: int


class CausalScorer(ModelScorer):
    """A step's reward depends only on the tokens up to it, so it is cached with its slot.

    Slots are sealed before they are computed. A later input of the batch then finds them like any cached prefix, and
    reads them in the same pass, since each layer stores its keys and values before any row attends.
    """

    def __init__(self, checkpoint: Checkpoint, reading: RewardModelSpec, plan: ModelPlan, pass_rows: int) -> None:
        native = plan.backend != "transformers"
        # Other architectures may scale or cap their logits, so there the tokens' are left to transformers.
        self._weights = reading.head.weights(checkpoint) if native or reading.head.layers else []
        if native:
            model = load_program(decoder_program(checkpoint, head=False), plan, weight_format(checkpoint, plan))
        else:
            model = load_model(checkpoint, plan)
        super().__init__(checkpoint.name, reading, model.max_model_len)
        self._model, self._pass_rows, self._flops = model, pass_rows, flops_per_token(checkpoint, head=not native)
        self.description, self.weight_bytes = model.description, model.weight_bytes
        self.slot_bytes, self.capacity = model.slot_bytes, model.num_kv_slots
        self.reset()

    def reset(self) -> None:
        self._table = KVSlotAllocator(self.capacity)
        self._rewards: dict[int, float] = {}  # by slot

    def _run(self, batch: list[EncodedInput]) -> list[ScorerOutput]:
        scores, wave = [], list[_AllocatedInput]()
        try:
            for marked, kind in batch:
                if not (laid := self._lay(marked, kind)):
                    scores += self._finish(wave)
                    wave, laid = [], self._lay(marked, kind)
                    assert laid, "an input that fits the cache fits once nothing else is held"
                wave.append(laid)
            return scores + self._finish(wave)
        except BaseException:
            self.reset()  # some sealed slots were never computed
            raise

    def _lay(self, marked: RewardTokens, kind: str) -> _AllocatedInput | None:
        """None if there is no room for it yet."""
        keys = list(marked.ids)
        for (
            position
        ) in marked.reward_positions:  # sealed under another name, so that a slot that is found has its reward
            keys[position] = ~keys[position]
        span = SequenceKV(self._table, kind)
        span.reuse_prefix(keys)
        start = len(span)
        try:
            span.keep(span.allocate(len(keys) - start))
        except KVCacheFull:
            span.truncate(0)
            return None
        span.cache_prefix(keys)
        return _AllocatedInput(marked, span, start)

    def _finish(self, wave: list[_AllocatedInput]) -> list[ScorerOutput]:
        for segments in self._passes(wave):
            for segment, readout in zip(segments, self._model.run(segments), strict=True):
                slots = segment.slots[list(segment.output_spec.rows)].tolist()
                self._rewards.update(zip(slots, self._read(readout) if slots else (), strict=True))
        scores = []
        for laid in wave:
            rewards = [self._rewards[slot] for slot in laid.span.slots[laid.marked.reward_positions].tolist()]
            computed = len(laid.span) - laid.start
            scores.append(ScorerOutput(rewards, computed, computed * self._flops))
            laid.span.truncate(0)
        return scores

    def _passes(self, wave: list[_AllocatedInput]) -> Iterator[list[Segment]]:
        """In order, each as full as it may be."""
        segments, room = [], self._pass_rows
        for laid in wave:
            start = laid.start
            while start < len(laid.span):
                segments.append(segment := self._segment(laid, range(start, min(start + room, len(laid.span)))))
                start, room = start + len(segment), room - len(segment)
                if not room:
                    yield segments
                    segments, room = [], self._pass_rows
        if segments:
            yield segments

    def _segment(self, laid: _AllocatedInput, rows: range) -> Segment:
        (ids, reads), slots, own = laid.marked, laid.span.slots, slice(rows.start, rows.stop)
        wanted = [position - rows.start for position in reads if position in rows]
        want = (
            OutputSpec(wanted, hidden_states=bool(self._weights), logits=not self._weights) if wanted else OutputSpec()
        )
        return Segment(ids[own], rows, slots[own], slots[: rows.start], want)

    def _read(self, readout: Readout) -> list[float]:
        """Row by row, so that a reward does not depend on the batch."""
        head = self._reading.head
        if readout.hidden_states is not None:
            return [head.reward(mlp_forward(self._weights, row)) for row in readout.hidden_states.numpy(force=True)]
        assert readout.logits is not None
        return [head.reward(row) for row in np.asarray(readout.logits[:, head.outputs].cpu())]
