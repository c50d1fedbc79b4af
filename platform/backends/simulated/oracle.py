"""A denoiser that is exactly right: each position's marginal over the valid answers to a task.

A slot holds a token and its position in place of keys and values, so a row knows just what attention would show it.
Caches, blocks and branches thus act on the oracle as they do on a network of one layer.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider.platform.backends.torch.sampler import sample_logits
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.errors import InputError
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Int32Array, Readout, Segment
from outrider.platform.tasks import IDS, MASK, SYMBOLS, Marginal, answers_to

MIN_PROB = 1e-12  # the probability of a token that no answer has there: its log is finite, and it is never sampled

_answers_to = lru_cache(maxsize=256)(answers_to)


class OracleDenoiser(Model):
    """A denoiser for the synthetic tasks that computes exact marginals, and has no weights."""

    def __init__(self, checkpoint: Checkpoint, num_kv_slots: int, threads: int) -> None:
        if checkpoint.vocab_size != len(SYMBOLS):
            raise InputError(f"{checkpoint.name} is an oracle of other tasks. Write it again with `train oracle`.")
        torch.set_num_threads(threads)
        self._entries = np.zeros((num_kv_slots, 2), np.int32)  # a slot's position and token
        self.vocab_size, self.max_model_len = checkpoint.vocab_size, checkpoint.max_model_len
        self.num_kv_slots = num_kv_slots
        self.weight_bytes, self.slot_bytes = 0, self._entries[0].nbytes
        self.description = "an exact oracle"

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        self._refuse_attention(segments)
        for segment in segments:  # all first, since a segment may read what another writes in this pass
            spec = segment.output_spec
            if spec.hidden_states or spec.aux_hidden_layers or segment.input_hidden_states is not None:
                raise InputError("An oracle has no hidden states, and this method needs them. Use a trained denoiser.")
            self._entries[segment.slots] = np.column_stack((segment.positions, segment.tokens))
        return [sample_logits(self._logits(segment), segment.output_spec) for segment in segments]

    def export_kv(self, slots: Int32Array) -> Tensor:
        return torch.from_numpy(self._entries[slots])

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        self._entries[slots] = entries.numpy()

    def _logits(self, segment: Segment) -> Tensor:
        entries, visible = self._entries[segment.key_slots], segment.full_mask()
        probs = np.full((len(segment.output_spec.rows), self.vocab_size), MIN_PROB, np.float32)
        views: dict[bytes, dict[int, Marginal]] = {}  # the rows of a block share one
        for row_probs, row in zip(probs, segment.output_spec.rows, strict=True):
            if (view := visible[row].tobytes()) not in views:
                views[view] = _marginals(entries[visible[row]])
            if marginal := views[view].get(int(segment.positions[row])):
                row_probs[[IDS[word] for word in marginal]] = list(marginal.values())
            else:
                row_probs[:] = 1 / self.vocab_size
        return torch.from_numpy(probs).log()


def _marginals(entries: NDArray[np.int32]) -> dict[int, Marginal]:
    """The marginal at each position. There are none if these tokens pose no task, or if no answer agrees with them."""
    words = {position: SYMBOLS[token] for position, token in sorted(entries.tolist())}
    start = next((position + 1 for position, word in words.items() if word == "="), 0)
    answers = _answers_to(" ".join(word for position, word in words.items() if position < start))
    if answers is None:
        return {}
    known = {position - start: word for position, word in words.items() if position >= start and word != MASK}
    return dict(enumerate(answers.marginals(known, max(words) + 1 - start) or (), start))
