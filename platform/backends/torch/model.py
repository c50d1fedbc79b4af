"""The model of the torch back end. `_ForwardPass.apply` is the readable definition of each operation."""

import copy
from collections.abc import Collection, Generator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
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


class TensorCacheModel(Model):
    """The base of the torch and triton models, whose KV cache is one tensor on the device."""

    _cache: Tensor  # [layers, 2, slots, kv_heads, head_dim]

    def export_kv(self, slots: Int32Array) -> Tensor:
        return self._cache.movedim(2, 0)[to_indices(slots, self._cache)]

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        self._cache.movedim(2, 0)[to_indices(slots, self._cache)] = entries.to(self._cache)

    def _exchange_kv(self, layer: int, slots: Tensor) -> Generator[Tensor, tuple[Int32Array, Tensor] | None, None]:
        cache = self._cache[layer].movedim(1, 0)
        if received := (yield cache[slots].cpu()):
            cache[to_indices(received[0], cache)] = received[1].to(cache)


class TorchModel(TensorCacheModel):
    """Interprets a `Program` with torch. Quantised weights are only rounded, so they save neither time nor memory."""

    def __init__(self, program: Program, device: str, dtype: torch.dtype, quantization: str | None, num_kv_slots: int):
        self._ops = [op_to_device(_rounded(op, quantization), device, dtype) for op in program.ops]
        embedding = None if program.embedding is None else program.embedding.to(device)
        self._program = replace(program, embedding=embedding, inv_freq=program.inv_freq.to(device))
        shape = (len(program.layers), 2, num_kv_slots, program.num_kv_heads, program.head_dim)
        self._cache = torch.empty(shape, device=device, dtype=dtype)

        self.vocab_size, self.max_model_len, self.num_kv_slots = program.vocab_size, program.max_model_len, num_kv_slots
        self.weight_bytes = sum(op.weight.nbytes for op in self._ops if isinstance(op, ops.Linear))
        self.slot_bytes = self._cache.nbytes // num_kv_slots
        rounding = f", rounded to {quantization}" if quantization else ""
        self.description = describe_torch_backend("torch", device, dtype) + rounding

    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        forward = _ForwardPass(segments, self._program, self._cache)
        for op in self._ops:
            forward.apply(op)
        return forward.readouts()

    @torch.no_grad()
    def run_with_kv_exchange(self, segments: Sequence[Segment]) -> KVExchange:
        forward = _ForwardPass(segments, self._program, self._cache)
        for op in self._ops:
            if isinstance(op, ops.Attention):
                yield from self._exchange_kv(op.layer, forward.slots)
            forward.apply(op)
        return forward.readouts()

    def without_sublayers(self, sublayers: Collection[int]) -> Model:
        view = copy.copy(self)
        view._ops = [op for op in self._ops if op.sublayer not in sublayers]
        view.weight_bytes = sum(op.weight.nbytes for op in view._ops if isinstance(op, ops.Linear))
        return view


class _ForwardPass:
    """The buffers of one pass, and the operations on them."""

    def __init__(self, segments: Sequence[Segment], program: Program, cache: Tensor) -> None:
        self._segments, self._program, self._cache = segments, program, cache
        self._specs = specs = [segment.output_spec for segment in segments]
        self._rows = rows = [slice(*ends) for ends in pairwise(accumulate(map(len, segments), initial=0))]
        self._outputs = to_indices([own.start + i for s, own in zip(specs, rows, strict=True) for i in s.rows], cache)
        self._keys = [to_indices(segment.key_slots, cache) for segment in segments]
        self.slots = to_indices(np.concatenate([segment.slots for segment in segments]), cache)
        angles = to_indices(np.concatenate([s.positions for s in segments]), cache)[:, None, None] * program.inv_freq
        self._cos, self._sin = ((wave * program.rope_scale).to(cache.dtype) for wave in (angles.cos(), angles.sin()))
        inputs = torch.cat([self._inputs(segment).to(cache) for segment in segments])
        self._buffers = dict(zip((Buffer.HIDDEN, Buffer.NORMED), inputs.chunk(1 + program.paired, 1), strict=False))
        self._to_capture = {program.capturable_layers.index(i) for spec in specs for i in spec.aux_hidden_layers}
        self._captured: dict[int, Tensor] = {}
        self._masks: dict[int | None, list[Tensor]] = {}  # by sliding window
        self._attention_weights = AttentionWeights(segments, program)

    def apply(self, op: ops.Op) -> None:
        buffers, outputs = self._buffers, self._outputs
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
                self._rope_and_cache(op)
            case ops.Attention():
                buffers[op.output] = self._attend(op)
            case ops.SiluAndMul(input, output):
                gate, up = buffers[input].chunk(2, -1)
                buffers[output] = functional.silu(gate) * up
            case ops.CaptureHidden(input, layer) if layer in self._to_capture:
                self._captured[self._program.capturable_layers[layer]] = buffers[input].float()
            case ops.SelectRows(names, i) if i not in self._to_capture and len(buffers[names[0]]) > len(outputs):
                buffers |= {name: buffers[name][outputs] for name in names if name in buffers}

    def readouts(self) -> list[Readout]:
        readouts, counts = [], [len(spec.rows) for spec in self._specs]
        states = self._buffers[self._program.output].split(counts)
        logits = self._buffers[Buffer.LOGITS].split(counts) if Buffer.LOGITS in self._buffers else None
        for index, (spec, rows) in enumerate(zip(self._specs, self._rows, strict=True)):
            readouts.append(readout := sample_logits(logits[index], spec) if logits else Readout())
            readout.hidden_states = states[index].float() if spec.hidden_states else None
            readout.aux_hidden_states = {layer: self._captured[layer][rows] for layer in spec.aux_hidden_layers}
        return self._attention_weights.attach(readouts)

    def _inputs(self, segment: Segment) -> Tensor:
        if segment.input_hidden_states is not None:
            return segment.input_hidden_states
        if self._program.embedding is None:
            raise ValueError("A stage after the first takes hidden rows, not tokens.")
        return self._program.embedding[to_indices(segment.tokens, self._cache)]

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), weight.shape, eps=self._program.rms_norm_eps).to(x.dtype) * weight

    def _rope_and_cache(self, op: ops.RopeAndCache) -> None:
        program, cos, sin = self._program, self._cos, self._sin
        heads = self._buffers[op.buffer].unflatten(1, (-1, program.head_dim))
        queries, keys, values = heads.split([program.num_heads, program.num_kv_heads, program.num_kv_heads], 1)
        for part, weight in ((queries, op.q_norm_weight), (keys, op.k_norm_weight)):
            low, high = (part if weight is None else self._norm(part, weight)).chunk(2, -1)
            part.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin), -1))
        self._cache[op.layer, 0, self.slots] = keys
        self._cache[op.layer, 1, self.slots] = values

    def _attend(self, op: ops.Attention) -> Tensor:
        cache, qkv, window = self._cache[op.layer], self._buffers[op.input], op.sliding_window
        if self._attention_weights.covers(op):
            self._attention_weights.add(op, qkv, lambda slots: cache[0, to_indices(slots, cache)])
        if window not in self._masks:
            self._masks[window] = [torch.as_tensor(s.full_mask(window), device=cache.device) for s in self._segments]
        queries = qkv.unflatten(1, (-1, self._program.head_dim))[:, : self._program.num_heads]
        per_segment = zip(self._rows, self._keys, self._masks[window], strict=True)
        return torch.cat([attend_segment(queries[rows], cache, slots, mask) for rows, slots, mask in per_segment])


def attend_segment(queries: Tensor, cache: Tensor, key_slots: Tensor, mask: Tensor) -> Tensor:
    """The attention of one segment's queries [rows, heads, dim] over some slots of one layer's KV cache."""
    query, key, value = (part.transpose(0, 1)[None] for part in (queries, *cache.index_select(1, key_slots)))
    heads = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    return heads[0].transpose(0, 1).flatten(1)


def op_to_device(op: ops.Op, device: str, dtype: torch.dtype) -> ops.Op:
    moved: dict[str, Any] = {name: part.to(device, dtype) for name, part in vars(op).items() if torch.is_tensor(part)}
    return replace(op, **moved)


def describe_torch_backend(backend: str, device: str, dtype: torch.dtype) -> str:
    threads = f", {torch.get_num_threads()} threads" if device == "cpu" else ""
    return f"{backend} ({device}), {str(dtype).removeprefix('torch.')}{threads}"


def _rounded(op: ops.Op, quantization: str | None) -> ops.Op:
    if not isinstance(op, ops.Linear):
        return op
    op = op.dequantized()
    return replace(op, weight=fake_quantize(op.weight, quantization)) if quantization else op


def to_indices(values: Sequence[int] | Int32Array, on_device_of: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=torch.long, device=on_device_of.device)
