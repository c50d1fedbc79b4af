"""A pass's draws as the C kernels take them, and their results as readouts.

One pass as the C kernels take it, with all the memory that its structure points to.
"""

from collections.abc import Sequence
from ctypes import c_void_p
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from outrider.platform.backends.cpu import bindings as c
from outrider.platform.backends.cpu.weight_packing import PAIR, mmap_zeros
from outrider.platform.core.segments import OutputSpec, Readout, Segment
from outrider.platform.models.ops import Buffer, Program


class CSamplingBatch:
    def __init__(self, wants: Sequence[OutputSpec], vocabulary: int) -> None:
        self._wants = [want.clamped_to(vocabulary) for want in wants]
        rows = sum(len(want.rows) for want in wants)
        width = max(want.num_candidates + want.num_logprobs for want in self._wants) + 1
        self._ids, self._values = np.zeros((rows, width), np.int32), np.zeros((rows, width), np.float32)
        self._spreads = np.zeros((rows, 5), np.float32)  # each with its chance
        self.structures = (c.SamplingStruct * rows)()  # a row with no draw keeps its zeros, and the kernels skip it
        ids, values, first = self._ids.ctypes.data, self._values.ctypes.data, 0
        for want in self._wants:
            for row, draw in enumerate(want.sampling, first):
                entry = self.structures[row]
                entry.vocabulary, entry.choices, entry.alternatives = (
                    want.vocab_size,
                    want.num_candidates,
                    want.num_logprobs,
                )
                entry.temperature, entry.noise_key = draw.temperature, draw.noise_key
                entry.top_k, entry.top_p, entry.min_p = min(draw.top_k, vocabulary), draw.top_p, draw.min_p
                entry.ids, entry.values = ids + 4 * width * row, values + 4 * width * row
                if want.logprob_stats:
                    entry.spread = self._spreads[row].ctypes.data
                if edits := draw.adjustments:
                    entry.edit_count, entry.repetition = len(edits.token_ids), edits.repetition_penalty
                    entry.edit_ids, entry.edits = edits.token_ids.ctypes.data, edits.amounts.ctypes.data
                    if edits.token_bitmask is not None:
                        if 32 * len(edits.token_bitmask) < entry.vocabulary:
                            raise ValueError("The allowed tokens must have a bit for each id.")
                        entry.allowed = edits.token_bitmask.ctypes.data
            first += len(want.rows)

    def readouts(self) -> list[Readout]:
        ids, values, first = self._ids.tolist(), self._values.tolist(), 0
        readouts = []
        for want in self._wants:
            readouts.append(readout := Readout())
            if want.logprob_stats:
                spreads = self._spreads[first : first + len(want.sampling)]
                readout.logprob_stats, readout.processed_logprobs = spreads[:, :4], spreads[:, 4].tolist()
            split, end = want.num_candidates, want.num_candidates + want.num_logprobs
            for row in range(first, first + len(want.sampling)):
                readout.tokens.append(ids[row][:split])
                readout.confidences.append(values[row][:split])
                if want.num_logprobs:
                    readout.alternatives.append(dict(zip(ids[row][split:end], values[row][split:end], strict=True)))
                    readout.logprobs.append(values[row][end])
            first += len(want.rows)
        return readouts


class CActivations:
    """Activations. They are kept from pass to pass, since fresh pages are slow to touch."""

    def __init__(self, widths: dict[Buffer, int]) -> None:
        self._widths = widths
        # The spare columns take a vector's overhang, and keep rows of a power of two off the same cache sets.
        self.strides = tuple(widths[name] + -widths[name] % PAIR + 16 for name in Buffer)
        self._arrays = [np.zeros((0, stride), np.float32) for stride in self.strides]

    def make_room(self, rows: int, wanted: int) -> None:
        for name, stride in zip(Buffer, self.strides, strict=True):
            if len(self._arrays[name]) < (needed := wanted if name is Buffer.LOGITS else rows):
                self._arrays[name] = mmap_zeros(4 * needed * stride).numpy().view(np.float32).reshape(needed, -1)
                self.addresses = tuple(array.ctypes.data for array in self._arrays)

    def write(self, name: Buffer, start: int, values: np.ndarray) -> None:
        self._arrays[name][start : start + len(values), : self._widths[name]] = values

    def view(self, name: Buffer, rows: int) -> Tensor:
        return torch.from_numpy(self._arrays[name][:rows, : self._widths[name]])

    def copy(self, name: Buffer, rows: slice) -> Tensor:
        return torch.from_numpy(self._arrays[name][rows, : self._widths[name]].copy())


class CForwardPass:
    def __init__(
        self,
        segments: Sequence[Segment],
        inputs: list[np.ndarray],
        program: Program,
        buffers: CActivations,
        threads: int,
    ) -> None:
        starts = list(accumulate(map(len, segments), initial=0))
        placed, rows = list(zip(segments, starts, strict=False)), starts[-1]
        self._placed, self._buffers, self._output = placed, buffers, program.output
        self._wanted = np.array(
            [start + row for segment, start in placed for row in segment.output_spec.rows], np.int32
        )
        self._positions = np.concatenate([segment.positions for segment in segments], dtype=np.int32)
        self.slots = np.concatenate([segment.slots for segment in segments], dtype=np.int32)
        self._draws = CSamplingBatch([segment.output_spec for segment in segments], program.widths[Buffer.LOGITS])
        width = program.widths[Buffer.HIDDEN]
        self._taps = {
            layer: torch.empty(rows, width, dtype=torch.float32)
            for s in segments
            for layer in s.output_spec.aux_hidden_layers
        }

        buffers.make_room(rows, len(self._wanted))
        for start, values in zip(starts, inputs, strict=False):
            buffers.write(Buffer.HIDDEN, start, values[:, :width] if program.paired else values)
            if program.paired:
                buffers.write(Buffer.NORMED, start, values[:, width:])
        self.struct = c.PassStruct(
            threads=threads,
            rows=rows,
            segment_count=len(segments),
            wanted_count=len(self._wanted),
            segments=(c.SegmentStruct * len(segments))(*(_describe(segment, start) for segment, start in placed)),
            positions=self._positions.ctypes.data,
            slots=self.slots.ctypes.data,
            wanted=self._wanted.ctypes.data,
            draws=self._draws.structures,
            buffers=buffers.addresses,
        )
        if self._taps:
            addresses = [
                self._taps[layer].data_ptr() if layer in self._taps else None for layer in program.capturable_layers
            ]
            self.struct.taps = (c_void_p * len(addresses))(*addresses)

    def copy(self, name: Buffer) -> Tensor:
        """Every row of a buffer, while the pass is paused."""
        return self._buffers.copy(name, slice(len(self.slots)))

    def view(self, name: Buffer, rows: int) -> Tensor:
        """Its first rows, to be changed in place."""
        return self._buffers.view(name, rows)

    def readouts(self) -> list[Readout]:
        readouts, first = self._draws.readouts(), 0
        for (segment, start), readout in zip(self._placed, readouts, strict=True):
            want, own = segment.output_spec, slice(first, first + len(segment.output_spec.rows))
            readout.logits = self._buffers.copy(Buffer.LOGITS, own) if want.logits else None
            readout.hidden_states = self._buffers.copy(self._output, own) if want.hidden_states else None
            readout.aux_hidden_states = {
                layer: self._taps[layer][start : start + len(segment)] for layer in want.aux_hidden_layers
            }
            first = own.stop
        return readouts


def _describe(segment: Segment, start: int) -> c.SegmentStruct:
    keys, mask = segment.key_slots, segment.tail_mask
    return c.SegmentStruct(start, len(segment), keys.ctypes.data, len(keys), mask.ctypes.data, mask.shape[1])
