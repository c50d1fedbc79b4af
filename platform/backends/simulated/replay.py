"""A model that computes nothing: it serves recorded outputs, and takes a stated time over each pass.

An exact method's text does not depend on rows that leave the recorded text, so those get some other row's outputs.
"""

import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.platform.backends.loader import ModelPlan
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.errors import InputError
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Int32Array, OutputSpec, Readout, SamplingMetadata, Segment
from outrider.platform.profiling.prices import Prices

# Ranked tokens and their confidences, by the key of the text up to a row and the key of its draw.
Recording = dict[tuple[int, int], tuple[list[int], list[float]]]

NO_TEXT = 0


class NotRecorded(InputError):
    """A method asked a stand-in for more than tokens."""


def text_key(before: int, token: int) -> int:
    return hash((before, token))  # of numbers, so the same in every process


def sampling_key(draw: SamplingMetadata) -> int:
    edited: tuple[float, ...] = ()
    if edits := draw.adjustments:
        arrays = (
            array.tobytes() for array in (edits.token_ids, edits.amounts, edits.token_bitmask) if array is not None
        )
        edited = (*map(zlib.crc32, arrays), edits.repetition_penalty)
    return hash((draw.noise_key, draw.temperature, draw.top_k, draw.top_p, draw.min_p, *edited))


@dataclass(frozen=True)
class ReplayLoader:
    recording: Recording
    prices: Prices  # of the whole model
    sleep: Callable[[float], None] | None = None  # for a simulated clock

    def __call__(self, checkpoint: Checkpoint, plan: ModelPlan, layers: range | None) -> Model:
        return ReplayModel(self, checkpoint, plan.num_kv_slots, layers or range(checkpoint.num_layers))


class ReplayModel(Model):
    def __init__(self, script: ReplayLoader, checkpoint: Checkpoint, capacity: int, layers: range) -> None:
        self._script, self._rows = script, list(script.recording.values())
        self._width = checkpoint.config.get_text_config().hidden_size
        self._share, self.simulated_cost = len(layers) / checkpoint.num_layers, script.prices.planning
        self._texts: dict[int, int] = {}  # by slot
        self._overslept = 0.0
        self.vocab_size, self.max_model_len, self.num_kv_slots = (
            checkpoint.vocab_size,
            checkpoint.max_model_len,
            capacity,
        )
        self.weight_bytes = int(script.prices.weight_bytes * self._share)
        self.slot_bytes = int(script.prices.slot_bytes * self._share)
        self.description = f"a stand-in ({script.prices.description})"

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        start, seconds = time.perf_counter(), self._script.prices(segments) * self._share
        end = start + seconds - self._overslept
        readouts = [self._read_out(self._write(segment), segment.output_spec) for segment in segments]
        if self._script.sleep:
            self._script.sleep(seconds)
        else:  # a sleep ends a little late, and the next is that much shorter, so the mean is the stated time
            time.sleep(max(0.0, end - time.perf_counter()))
            self._overslept = min(time.perf_counter() - end, seconds / 10)
        return readouts

    def export_kv(self, slots: Int32Array) -> Tensor:
        return torch.tensor([[self._texts.get(slot, NO_TEXT)] for slot in slots.tolist()])

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        self._texts |= zip(slots.tolist(), entries[:, 0].tolist(), strict=True)

    def _write(self, segment: Segment) -> list[int]:
        """The key of each row's text. A row follows the last key that it sees before its own."""
        mask, keys = segment.tail_mask, segment.key_slots
        first, own, texts = len(keys) - mask.shape[1], mask.shape[1] - len(segment), []
        for row, (token, slot) in enumerate(zip(segment.tokens, segment.slots.tolist(), strict=True)):
            before = first + mask[row, : own + row].tobytes().rfind(1)
            texts.append(text_key(self._texts.get(int(keys[before]), NO_TEXT) if before >= 0 else NO_TEXT, token))
            self._texts[slot] = texts[-1]
        return texts

    def _read_out(self, texts: list[int], want: OutputSpec) -> Readout:
        if want.num_logprobs or want.logits or want.aux_hidden_layers or want.attention_layers:
            raise NotRecorded("A stand-in has only tokens to give, and this method reads more of the target than that.")
        readout = Readout(hidden_states=torch.zeros(len(want.rows), self._width) if want.hidden_states else None)
        for row, draw in zip(want.rows, want.sampling, strict=False):
            recorded = self._script.recording.get((texts[row], sampling_key(draw)))
            tokens, confidences = recorded or self._rows[texts[row] % len(self._rows)]
            readout.tokens.append(tokens[: want.num_candidates])
            readout.confidences.append(confidences[: want.num_candidates])
        return readout
