"""The torch back end: the readable meaning of each operation, on any torch device."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outrider.platform.backends.quantization import fake_quantize
from outrider.platform.backends.torch.attention_weights import AttentionWeights
from outrider.platform.backends.torch.sampler import sample_logits
from outrider.platform.core.model import KVExchange, Model
from outrider.platform.core.segments import Int32Array, Readout, Segment
from outrider.platform.models import ops
from outrider.platform.models.ops import Buffer, Program


@dataclass
class _Pass:
    segments: Sequence[Segment]
    rows: list[slice]  # of each segment
    keys: list[Tensor]
    slots: Tensor
    wanted: Tensor
    tapped: set[int]  # counted as the operations count layers
    cos: Tensor
    sin: Tensor
    buffers: dict[Buffer, Tensor]
    weights: AttentionWeights
    taps: dict[int, Tensor] = field(default_factory=dict)
    masks: dict[int | None, list[Tensor]] = field(default_factory=dict)  # by window


class TorchModel(Model):
    def __init__(self, program: Program, device: str, dtype: torch.dtype, quantization: str | None, capacity: int):
        self._program, self._device, self._dtype = program, device, dtype
        self._ops = [self._place(op, quantization) for op in program.ops]
        self._embedding = None if program.embedding is None else program.embedding.to(device)
        self._frequencies = program.inv_freq.to(device)
        shape = (len(program.layers), 2, capacity, program.num_kv_heads, program.head_dim)
        self._cache = torch.empty(shape, device=device, dtype=dtype)

        self.vocab_size, self.max_model_len, self.num_kv_slots = (
            program.widths[Buffer.LOGITS],
            program.max_model_len,
            capacity,
        )
        self.weight_bytes = sum(op.weight.nbytes for op in self._ops if isinstance(op, ops.Linear))
        self.slot_bytes = self._cache.nbytes // capacity
        self.description = describe_torch_backend("torch", device, dtype) + (
            f", rounded to {quantization}" if quantization else ""
        )

    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        work = self._start(segments)
        for op in self._ops:
            self._apply(op, work)
        return self._finish(work)

    @torch.no_grad()
    def run_with_kv_exchange(self, segments: Sequence[Segment]) -> KVExchange:
        work = self._start(segments)
        for op in self._ops:
            if isinstance(op, ops.Attention):
                layer = self._cache[op.layer].movedim(1, 0)
                if received := (yield layer[work.slots].cpu()):
                    layer[self._indices(received[0])] = received[1].to(layer)
            self._apply(op, work)
        return self._finish(work)

    def without_sublayers(self, sublayers: Collection[int]) -> Model:
        view = copy.copy(self)
        view._ops = [op for op in self._ops if op.sublayer not in sublayers]
        view.weight_bytes = sum(op.weight.nbytes for op in view._ops if isinstance(op, ops.Linear))
        return view

    def export_kv(self, slots: Int32Array) -> Tensor:
        return self._cache[:, :, self._indices(slots)].movedim(2, 0)

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        self._cache[:, :, self._indices(slots)] = entries.movedim(0, 2).to(self._cache)

    def _apply(self, op: ops.Op, work: _Pass) -> None:
        buffers = work.buffers
        match op:
            case ops.RMSNorm(input, output, weight):
                buffers[output] = self._norm(buffers[input], weight)
            case ops.Linear(input, output, weight, bias, accumulate):
                product = functional.linear(buffers[input], weight, bias)
                buffers[output] = buffers[output] + product if accumulate else product
            case ops.Collective(name, run):
                if missing := self._program.widths[name] - buffers[name].shape[1]:
                    buffers[name] = functional.pad(buffers[name], (0, missing))
                run(buffers[name])
            case ops.RopeAndCache():
                self._rope_store(op, work)
            case ops.Attention():
                buffers[op.output] = self._attend(op, work)
            case ops.SiluAndMul(input, output):
                gate, up = buffers[input].chunk(2, -1)
                buffers[output] = functional.silu(gate) * up
            case ops.CaptureHidden(input, index) if index in work.tapped:
                work.taps[self._program.capturable_layers[index]] = buffers[input].float()
            case ops.SelectRows(names, index) if index not in work.tapped and len(buffers[names[0]]) > len(work.wanted):
                buffers |= {name: buffers[name][work.wanted] for name in names if name in buffers}

    def _norm(self, x: Tensor, gains: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), gains.shape, eps=self._program.rms_norm_eps).to(x.dtype) * gains

    def _rope_store(self, op: ops.RopeAndCache, work: _Pass) -> None:
        program = self._program
        heads = work.buffers[op.buffer].unflatten(1, (-1, program.head_dim))
        queries, keys, values = heads.split([program.num_heads, program.num_kv_heads, program.num_kv_heads], 1)
        for part, gains in ((queries, op.q_norm_weight), (keys, op.k_norm_weight)):
            low, high = (part if gains is None else self._norm(part, gains)).chunk(2, -1)
            part.copy_(torch.cat((low * work.cos - high * work.sin, high * work.cos + low * work.sin), -1))
        self._cache[op.layer, 0, work.slots] = keys
        self._cache[op.layer, 1, work.slots] = values

    def _attend(self, op: ops.Attention, work: _Pass) -> Tensor:
        if work.weights.wants(op):
            work.weights.add(op, work.buffers[op.input], lambda own: self._cache[op.layer, 0, self._indices(own)])
        if op.sliding_window not in work.masks:
            work.masks[op.sliding_window] = [
                torch.as_tensor(s.full_mask(op.sliding_window), device=self._device) for s in work.segments
            ]
        queries = work.buffers[op.input].unflatten(1, (-1, self._program.head_dim))[:, : self._program.num_heads]
        mixed = []
        for rows, slots, mask in zip(work.rows, work.keys, work.masks[op.sliding_window], strict=True):
            parts = (queries[rows], *self._cache[op.layer].index_select(1, slots))
            query, key, value = (part.transpose(0, 1)[None] for part in parts)
            heads = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
            mixed.append(heads[0].transpose(0, 1).flatten(1))
        return torch.cat(mixed)

    def _start(self, segments: Sequence[Segment]) -> _Pass:
        ends = accumulate(map(len, segments))
        rows = [slice(end - len(segment), end) for segment, end in zip(segments, ends, strict=True)]
        wanted = [
            own.start + row for segment, own in zip(segments, rows, strict=True) for row in segment.output_spec.rows
        ]
        positions = self._indices(np.concatenate([segment.positions for segment in segments]))
        angles = positions[:, None, None] * self._frequencies
        cos, sin = ((wave * self._program.rope_scale).to(self._dtype) for wave in (angles.cos(), angles.sin()))
        inputs = torch.cat([self._inputs(segment).to(self._device, self._dtype) for segment in segments])
        return _Pass(
            segments=segments,
            rows=rows,
            keys=[self._indices(segment.key_slots) for segment in segments],
            slots=self._indices(np.concatenate([segment.slots for segment in segments])),
            wanted=self._indices(wanted),
            tapped={
                self._program.capturable_layers.index(layer)
                for segment in segments
                for layer in segment.output_spec.aux_hidden_layers
            },
            cos=cos,
            sin=sin,
            buffers=dict(zip((Buffer.HIDDEN, Buffer.NORMED), inputs.chunk(1 + self._program.paired, 1), strict=False)),
            weights=AttentionWeights(segments, self._program),
        )

    def _finish(self, work: _Pass) -> list[Readout]:
        readouts, counts = [], [len(segment.output_spec.rows) for segment in work.segments]
        states = work.buffers[self._program.output].split(counts)
        logits = work.buffers[Buffer.LOGITS].split(counts) if Buffer.LOGITS in work.buffers else None
        for index, segment in enumerate(work.segments):
            readout = sample_logits(logits[index], segment.output_spec) if logits else Readout()
            readout.hidden_states = states[index].float() if segment.output_spec.hidden_states else None
            readout.aux_hidden_states = {
                layer: work.taps[layer][work.rows[index]] for layer in segment.output_spec.aux_hidden_layers
            }
            readouts.append(readout)
        return work.weights.attach(readouts)

    def _inputs(self, segment: Segment) -> Tensor:
        if segment.input_hidden_states is not None:
            return segment.input_hidden_states
        if self._embedding is None:
            raise ValueError("A stage after the first takes hidden rows, not tokens.")
        return self._embedding[self._indices(segment.tokens)]

    def _indices(self, values: Sequence[int] | Int32Array) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)

    def _place(self, op: ops.Op, quantization: str | None) -> ops.Op:
        if isinstance(op, ops.Linear):
            op = op.dequantized()
            op = replace(op, weight=fake_quantize(op.weight, quantization)) if quantization else op
        moved: dict[str, Any] = {
            name: value.to(self._device, self._dtype) for name, value in vars(op).items() if torch.is_tensor(value)
        }
        return type(op)(**vars(op) | moved)


def describe_torch_backend(backend: str, device: str, dtype: torch.dtype) -> str:
    threads = f", {torch.get_num_threads()} threads" if device == "cpu" else ""
    return f"{backend} ({device}), {str(dtype).removeprefix('torch.')}{threads}"
