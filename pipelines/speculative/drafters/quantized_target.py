"""A quantised copy of the target, which drafts over a coarse copy of the target's own cache."""

from contextlib import suppress
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from outrider.pipelines.speculative.drafter import BorrowedKV, DrafterContext, History, Needs, Sync
from outrider.pipelines.speculative.drafters.self_draft import SelfDraftContext, SelfDrafter
from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.backends.torch.threads import one_torch_thread
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.errors import InputError
from outrider.platform.kv_cache.allocator import KVCacheFull, KVSlotAllocator, SequenceKV
from outrider.platform.models.architectures.base import head_dim

_CHUNK = 256  # entries copied at a time


def fake_quantize_kv(entries: Tensor, bits: int) -> Tensor:
    """A group of [tokens, layers, 2, heads, channels]. A key's channel shares a grid, and so does a token's value."""
    parts = []
    for part, axis in zip(entries.float().unbind(2), (0, -1), strict=True):
        low = part.amin(axis, keepdim=True)
        step = ((part.amax(axis, keepdim=True) - low) / (2**bits - 1)).clamp(min=torch.finfo().tiny)
        parts.append(low + ((part - low) / step).round() * step)
    return torch.stack(parts, 2)


class QuantizedTargetDrafter(SelfDrafter):
    def __init__(self, resources: DrafterContext, length: int, weights: Literal["int4", "int8"], bits: int) -> None:
        super().__init__(length)
        assert resources.target and resources.config
        if resources.target.simulated_cost:  # on a simulated clock, its drafts would be free
            raise InputError("quantspec's copy has no price, so it cannot be predicted. Run it for real.")
        checkpoint = Checkpoint(resources.config.model_source)
        plan = plan_model(checkpoint, replace(resources.config, quantization={"draft": weights}), "draft")
        if plan.backend not in ("c", "torch"):
            raise InputError(
                f"quantspec cannot read the cache of the {plan.backend} back end. Use backend: c or torch."
            )
        self._target, self._model = resources.target, load_model(checkpoint, plan)
        self._bits, self._group = bits, head_dim(checkpoint.config)
        self.needs, self.table = Needs(scratch_slots=1), KVSlotAllocator(self._model.num_kv_slots)
        self._spans: dict[History, SequenceKV] = {}
        self._leases: dict[History, BorrowedKV | None] = {}

    def observe(self, history: History, sync: Sync) -> None:
        self._leases[history] = sync.borrowed_kv

    def round_context(self, history: History) -> SelfDraftContext | None:
        span, lease = self._spans.setdefault(history, SequenceKV(self.table)), self._leases[history]
        span.keep(())
        with suppress(KVCacheFull), one_torch_thread():
            if lease:
                self._copy(span, lease)
                scratch = span.allocate(min(self._length, self.table.num_free))
                return SelfDraftContext(self._model, BorrowedKV(span.slots, scratch), 0.0)
        return None

    def forget(self, history: History, finished: bool) -> None:
        del self._leases[history]
        if history in self._spans:
            self._spans.pop(history).truncate(0)

    def _copy(self, span: SequenceKV, lease: BorrowedKV) -> None:
        """A group is rounded once a whole one has followed it, so the latest entries are always exact."""
        before, slots = len(span), span.allocate(len(lease.context) - len(span))
        for start in range(0, len(slots), _CHUNK):
            part = slice(start, start + _CHUNK)
            self._model.import_kv(slots[part], self._target.export_kv(lease.context[before:][part]))
        span.keep(slots)
        for group in range(max(0, before // self._group - 1), len(span) // self._group - 1):
            if self._bits:
                entries = self._model.export_kv(own := span.slots[group * self._group : (group + 1) * self._group])
                entries[..., : self._group] = fake_quantize_kv(
                    entries[..., : self._group], self._bits
                )  # the rest is padding
                self._model.import_kv(own, entries)
