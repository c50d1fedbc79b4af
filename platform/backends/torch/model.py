"""The model of the torch back end. `_apply` is the readable definition of each operation."""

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
class _ForwardPass:
    """The state of one pass while its operations run."""

    segments: Sequence[Segment]
    rows: list[slice]  # of each segment
    keys: list[Tensor]  # the key slots of each segment
    slots: Tensor
    output_rows: Tensor
    captured_layers: set[int]  # counted from the stage's first layer
    cos: Tensor
    sin: Tensor
    buffers: dict[Buffer, Tensor]
    weights: AttentionWeights
    captured: dict[int, Tensor] = field(default_factory=dict)
    masks: dict[int | None, list[Tensor]] = field(default_factory=dict)  # by sliding window


class TorchModel(Model):
    """Interprets a `Program` with torch. Quantised weights are only rounded, so they save neither time nor memory."""

    def __init__(self, program: Program, device: str, dtype: torch.dtype, quantization: str | None, num_kv_slots: int):
        self._program, self._device, self._dtype = program, device, dtype
        self._ops = [self._to_device(op, quantization) for op in program.ops]
        self._embedding = None if program.embedding is None else program.embedding.to(device)
        self._inv_freq = program.inv_freq.to(device)
        shape = (len(program.layers), 2, num_kv_slots, program.num_kv_heads, program.head_dim)
        self._cache = torch.empty(shape, device=device, dtype=dtype)

        self.vocab_size, self.max_model_len, self.num_kv_slots = program.vocab_size, program.max_model_len, num_kv_slots
        self.weight_bytes = sum(op.weight.nbytes for op in self._ops if isinstance(op, ops.Linear))
        self.slot_bytes = self._cache.nbytes // num_kv_slots
        rounding = f", rounded to {quantization}" if quantization else ""
        self.description = describe_torch_backend("torch", device, dtype) + rounding

    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        forward = self._start(segments)
        for op in self._ops:
            self._apply(op, forward)
        return self._finish(forward)

    @torch.no_grad()
    def run_with_kv_exchange(self, segments: Sequence[Segment]) -> KVExchange:
        forward = self._start(segments)
        for op in self._ops:
            if isinstance(op, ops.Attention):
                layer = self._cache[op.layer].movedim(1, 0)
                if received := (yield layer[forward.slots].cpu()):
                    layer[self._indices(received[0])] = received[1].to(layer)
            self._apply(op, forward)
        return self._finish(forward)

    def without_sublayers(self, sublayers: Collection[int]) -> Model:
        view = copy.copy(self)
        view._ops = [op for op in self._ops if op.sublayer not in sublayers]
        view.weight_bytes = sum(op.weight.nbytes for op in view._ops if isinstance(op, ops.Linear))
        return view

    def export_kv(self, slots: Int32Array) -> Tensor:
        return self._cache[:, :, self._indices(slots)].movedim(2, 0)

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        self._cache[:, :, self._indices(slots)] = entries.movedim(0, 2).to(self._cache)

    def _apply(self, op: ops.Op, forward: _ForwardPass) -> None:
        buffers = forward.buffers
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
                self._rope_and_cache(op, forward)
            case ops.Attention():
                buffers[op.output] = self._attend(op, forward)
            case ops.SiluAndMul(input, output):
                gate, up = buffers[input].chunk(2, -1)
                buffers[output] = functional.silu(gate) * up
            case ops.CaptureHidden(input, index) if index in forward.captured_layers:
                forward.captured[self._program.capturable_layers[index]] = buffers[input].float()
            case ops.SelectRows(names, index) if index not in forward.captured_layers and len(buffers[names[0]]) > len(
                forward.output_rows
            ):
                buffers |= {name: buffers[name][forward.output_rows] for name in names if name in buffers}

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), weight.shape, eps=self._program.rms_norm_eps).to(x.dtype) * weight

    def _rope_and_cache(self, op: ops.RopeAndCache, forward: _ForwardPass) -> None:
        program = self._program
        heads = forward.buffers[op.buffer].unflatten(1, (-1, program.head_dim))
        queries, keys, values = heads.split([program.num_heads, program.num_kv_heads, program.num_kv_heads], 1)
        for part, weight in ((queries, op.q_norm_weight), (keys, op.k_norm_weight)):
            low, high = (part if weight is None else self._norm(part, weight)).chunk(2, -1)
            part.copy_(torch.cat((low * forward.cos - high * forward.sin, high * forward.cos + low * forward.sin), -1))
        self._cache[op.layer, 0, forward.slots] = keys
        self._cache[op.layer, 1, forward.slots] = values

    def _attend(self, op: ops.Attention, forward: _ForwardPass) -> Tensor:
        if forward.weights.covers(op):
            forward.weights.add(op, forward.buffers[op.input], lambda own: self._cache[op.layer, 0, self._indices(own)])
        if op.sliding_window not in forward.masks:
            forward.masks[op.sliding_window] = [
                torch.as_tensor(s.full_mask(op.sliding_window), device=self._device) for s in forward.segments
            ]
        queries = forward.buffers[op.input].unflatten(1, (-1, self._program.head_dim))[:, : self._program.num_heads]
        outputs = []
        for rows, slots, mask in zip(forward.rows, forward.keys, forward.masks[op.sliding_window], strict=True):
            parts = (queries[rows], *self._cache[op.layer].index_select(1, slots))
            query, key, value = (part.transpose(0, 1)[None] for part in parts)
            heads = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
            outputs.append(heads[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _start(self, segments: Sequence[Segment]) -> _ForwardPass:
        ends = accumulate(map(len, segments))
        rows = [slice(end - len(segment), end) for segment, end in zip(segments, ends, strict=True)]
        specs = [segment.output_spec for segment in segments]
        output_rows = [own.start + row for spec, own in zip(specs, rows, strict=True) for row in spec.rows]
        positions = self._indices(np.concatenate([segment.positions for segment in segments]))
        angles = positions[:, None, None] * self._inv_freq
        cos, sin = ((wave * self._program.rope_scale).to(self._dtype) for wave in (angles.cos(), angles.sin()))
        inputs = torch.cat([self._inputs(segment).to(self._device, self._dtype) for segment in segments])
        return _ForwardPass(
            segments=segments,
            rows=rows,
            keys=[self._indices(segment.key_slots) for segment in segments],
            slots=self._indices(np.concatenate([segment.slots for segment in segments])),
            output_rows=self._indices(output_rows),
            captured_layers={
                self._program.capturable_layers.index(i) for spec in specs for i in spec.aux_hidden_layers
            },
            cos=cos,
            sin=sin,
            buffers=dict(zip((Buffer.HIDDEN, Buffer.NORMED), inputs.chunk(1 + self._program.paired, 1), strict=False)),
            weights=AttentionWeights(segments, self._program),
        )

    def _finish(self, forward: _ForwardPass) -> list[Readout]:
        readouts, counts = [], [len(segment.output_spec.rows) for segment in forward.segments]
        states = forward.buffers[self._program.output].split(counts)
        logits = forward.buffers[Buffer.LOGITS].split(counts) if Buffer.LOGITS in forward.buffers else None
        for index, segment in enumerate(forward.segments):
            spec, rows = segment.output_spec, forward.rows[index]
            readout = sample_logits(logits[index], spec) if logits else Readout()
            readout.hidden_states = states[index].float() if spec.hidden_states else None
            readout.aux_hidden_states = {layer: forward.captured[layer][rows] for layer in spec.aux_hidden_layers}
            readouts.append(readout)
        return forward.weights.attach(readouts)

    def _inputs(self, segment: Segment) -> Tensor:
        if segment.input_hidden_states is not None:
            return segment.input_hidden_states
        if self._embedding is None:
            raise ValueError("A stage after the first takes hidden rows, not tokens.")
        return self._embedding[self._indices(segment.tokens)]

    def _indices(self, values: Sequence[int] | Int32Array) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)

    def _to_device(self, op: ops.Op, quantization: str | None) -> ops.Op:
        if isinstance(op, ops.Linear):
            op = op.dequantized()
            op = replace(op, weight=fake_quantize(op.weight, quantization)) if quantization else op
        moved: dict[str, Any] = {
            name: value.to(self._device, self._dtype) for name, value in vars(op).items() if torch.is_tensor(value)
        }
        return replace(op, **moved)


def describe_torch_backend(backend: str, device: str, dtype: torch.dtype) -> str:
    threads = f", {torch.get_num_threads()} threads" if device == "cpu" else ""
    return f"{backend} ({device}), {str(dtype).removeprefix('torch.')}{threads}"
