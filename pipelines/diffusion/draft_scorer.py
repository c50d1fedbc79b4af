"""A small causal model, as a second opinion on a denoiser's proposals."""

import numpy as np

from outrider.pipelines.diffusion.canvas import DraftScoreRequest, Floats
from outrider.pipelines.workers.pipeline_parallel import to_array
from outrider.platform.core.model import Model
from outrider.platform.core.segments import OutputSpec, Segment
from outrider.platform.kv_cache.allocator import KVSlotAllocator, SequenceKV


class DiffusionDraftScorer:
    """It keeps nothing for a request. What it has read is found again as a cached prefix."""

    def __init__(self, model: Model) -> None:
        self.table, self._model = KVSlotAllocator(model.num_kv_slots), model
        self._reach = min(model.max_model_len, model.num_kv_slots)

    def __call__(self, passages: list[DraftScoreRequest]) -> list[Floats]:
        """Rows that would lie beyond the model's window are left out."""
        logits = [np.empty((0, self._model.vocab_size), np.float32)] * len(passages)
        spans = {
            i: SequenceKV(self.table, each.cache_namespace)
            for i, each in enumerate(passages)
            if each.start <= self._reach
        }
        try:  # if the cache is too full for them all, the engine asks for each alone
            segments = [self._segment(passages[index], span) for index, span in spans.items()]
            readouts = self._model.run(segments) if segments else []
            for (index, span), segment, readout in zip(spans.items(), segments, readouts, strict=True):
                assert readout.logits is not None
                logits[index], (tokens, start, _) = to_array(readout.logits), passages[index]
                span.keep(segment.slots)
                span.cache_prefix(tokens[:start])
        finally:
            for span in spans.values():
                span.truncate(0)
        return logits

    def _segment(self, passage: DraftScoreRequest, span: SequenceKV) -> Segment:
        span.reuse_prefix(passage.tokens[: passage.start - 1])
        rows = range(len(span), min(len(passage.tokens) - 1, self._reach))
        tokens = [token if token < self._model.vocab_size else 0 for token in passage.tokens[rows.start : rows.stop]]
        want = OutputSpec(range(passage.start - 1 - rows.start, len(rows)), logits=True)
        return Segment(tokens, rows, span.allocate(len(rows)), span.slots, want)
