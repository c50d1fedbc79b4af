"""Scores with a causal reward model, through `Model.run` and a prefix cache."""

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
    """An input that has a KV slot for every token."""

    tokens: RewardTokens
    kv: SequenceKV
    num_cached_tokens: int


class CausalScorer(ModelScorer):
    """A scorer whose rewards depend only on earlier tokens, so that each reward is cached with its token's slot.

    Slots enter the prefix cache before they are computed. A later input of the same batch finds those slots like any
    cached prefix, and can read them in the same pass, since each layer stores its keys and values before any row
    attends.
    """

    def __init__(self, checkpoint: Checkpoint, spec: RewardModelSpec, plan: ModelPlan, pass_rows: int) -> None:
        native = plan.backend != "transformers"
        # Other architectures may scale or cap their logits, so transformers computes their token logits.
        self._weights = spec.head.weights(checkpoint) if native or spec.head.layers else []
        if native:
            model = load_program(decoder_program(checkpoint, head=False), plan, weight_format(checkpoint, plan))
        else:
            model = load_model(checkpoint, plan)
        super().__init__(checkpoint.name, spec, model.max_model_len)
        self._model, self._pass_rows, self._flops = model, pass_rows, flops_per_token(checkpoint, head=not native)
        self.description, self.weight_bytes = model.description, model.weight_bytes
        self.slot_bytes, self.num_kv_slots = model.slot_bytes, model.num_kv_slots
        self.reset()

    def reset(self) -> None:
        self._allocator = KVSlotAllocator(self.num_kv_slots)
        self._rewards: dict[int, float] = {}  # by slot

    def _run(self, batch: list[EncodedInput]) -> list[ScorerOutput]:
        scores, sub_batch = [], list[_AllocatedInput]()
        try:
            for tokens, namespace in batch:
                if not (allocated := self._allocate(tokens, namespace)):
                    scores += self._compute(sub_batch)
                    sub_batch, allocated = [], self._allocate(tokens, namespace)
                    assert allocated, "an input that fits the empty cache must fit now"
                sub_batch.append(allocated)
            return scores + self._compute(sub_batch)
        except BaseException:
            self.reset()  # some slots in the prefix cache were never computed
            raise

    def _allocate(self, tokens: RewardTokens, namespace: str) -> _AllocatedInput | None:
        """Returns None if the cache has too few free slots for the input."""
        keys = list(tokens.ids)
        # A reward position has its own prefix cache key, so a cache hit there always has a stored reward.
        for position in tokens.reward_positions:
            keys[position] = ~keys[position]
        kv = SequenceKV(self._allocator, namespace)
        kv.reuse_prefix(keys)
        start = len(kv)
        try:
            kv.keep(kv.allocate(len(keys) - start))
        except KVCacheFull:
            kv.truncate(0)
            return None
        kv.cache_prefix(keys)
        return _AllocatedInput(tokens, kv, start)

    def _compute(self, sub_batch: list[_AllocatedInput]) -> list[ScorerOutput]:
        for segments in self._passes(sub_batch):
            for segment, readout in zip(segments, self._model.run(segments), strict=True):
                slots = segment.slots[list(segment.output_spec.rows)].tolist()
                self._rewards.update(zip(slots, self._rewards_of(readout) if slots else (), strict=True))
        scores = []
        for allocated in sub_batch:
            rewards = [self._rewards[slot] for slot in allocated.kv.slots[allocated.tokens.reward_positions].tolist()]
            computed = len(allocated.kv) - allocated.num_cached_tokens
            scores.append(ScorerOutput(rewards, computed, computed * self._flops))
            allocated.kv.truncate(0)
        return scores

    def _passes(self, sub_batch: list[_AllocatedInput]) -> Iterator[list[Segment]]:
        """Splits the uncached tokens into forward passes of at most `pass_rows` rows, in order."""
        segments, free_rows = [], self._pass_rows
        for allocated in sub_batch:
            start = allocated.num_cached_tokens
            while start < len(allocated.kv):
                rows = range(start, min(start + free_rows, len(allocated.kv)))
                segments.append(self._segment(allocated, rows))
                start, free_rows = rows.stop, free_rows - len(rows)
                if not free_rows:
                    yield segments
                    segments, free_rows = [], self._pass_rows
        if segments:
            yield segments

    def _segment(self, allocated: _AllocatedInput, rows: range) -> Segment:
        (ids, positions), slots, part = allocated.tokens, allocated.kv.slots, slice(rows.start, rows.stop)
        wanted = [position - rows.start for position in positions if position in rows]
        own_head = bool(self._weights)
        output_spec = OutputSpec(wanted, hidden_states=own_head, logits=not own_head) if wanted else OutputSpec()
        return Segment(ids[part], rows, slots[part], slots[: rows.start], output_spec)

    def _rewards_of(self, readout: Readout) -> list[float]:
        """Applies the reward head row by row, so that a reward does not depend on the batch."""
        head = self._spec.head
        if readout.hidden_states is not None:
            return [head.reward(mlp_forward(self._weights, row)) for row in readout.hidden_states.numpy(force=True)]
        assert readout.logits is not None
        return [head.reward(row) for row in np.asarray(readout.logits[:, head.outputs].cpu())]
