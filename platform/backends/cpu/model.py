"""The models of the C back end. Activations, sums and the KV cache are float32."""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.platform.backends.cpu import bindings as c
from outrider.platform.backends.cpu.forward_pass import CActivations, CForwardPass
from outrider.platform.backends.cpu.weight_packing import FORMATS, PAIR, WeightArena, mmap_zeros, pack_weight
from outrider.platform.backends.torch.attention_weights import AttentionWeights
from outrider.platform.backends.torch.threads import one_torch_thread
from outrider.platform.core.model import KVExchange, Model
from outrider.platform.core.segments import Int32Array, Readout, Segment
from outrider.platform.models import ops
from outrider.platform.models.embedding import NumpyEmbedding
from outrider.platform.models.ops import Buffer, Program

_OP_KINDS = [  # in the order of OpKind in native.h
    ops.RMSNorm,
    ops.Linear,
    ops.RopeAndCache,
    ops.Attention,
    ops.SiluAndMul,
    ops.CaptureHidden,
    ops.SelectRows,
]


class _CompiledOp(NamedTuple):
    op: ops.Op  # a Linear has an empty weight here, since only the packed copy is kept
    struct: c.OpStruct | None  # None for a Collective, which runs in Python


class CModel(Model):
    """A model on the C kernels. One call runs a whole forward pass and samples its tokens."""

    def __init__(self, program: Program, format: str, num_kv_slots: int, threads: int) -> None:
        self._library = c.load_library()
        self._instruction_set = self._library.instruction_set()
        self._program, self._format, self._threads = program, format, threads
        self._arena = WeightArena()
        self._constants: list[Tensor] = []  # kept alive here, since C holds only their addresses
        self._embedding = None if program.embedding is None else NumpyEmbedding(program.embedding)

        dim, num_pages = _round_up(program.head_dim, 16), _round_up(num_kv_slots, c.PAGE) // c.PAGE
        shape = (num_pages, len(program.layers), 2, program.num_kv_heads, c.PAGE, dim)
        self._cache = mmap_zeros(4 * int(np.prod(shape))).view(torch.float32).view(shape)
        # A pass that pauses holds one set of buffers, so that other passes can run meanwhile.
        self._idle_activations = [CActivations(program.widths)]

        compiled = [self._compile(op) for op in program.ops]
        self._model = c.ModelStruct(
            num_layers=len(program.layers),
            num_heads=program.num_heads,
            num_kv_heads=program.num_kv_heads,
            head_dim=program.head_dim,
            cache_dim=dim,
            cache=self._cache.data_ptr(),
            inv_freq=self._floats(program.inv_freq),
            widths=tuple(program.widths[name] for name in Buffer),
            strides=self._idle_activations[0].strides,
            rms_norm_eps=program.rms_norm_eps,
            rope_scale=program.rope_scale,
        )
        self._set_ops(compiled)
        self.vocab_size, self.max_model_len, self.num_kv_slots = program.vocab_size, program.max_model_len, num_kv_slots
        self.weight_bytes = sum(constant.nbytes for constant in self._constants)
        self.slot_bytes = self._cache[0].nbytes // c.PAGE
        self.description = f"c ({self._instruction_set}), {format}, {threads} threads"

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        with self._start(segments) as forward:
            if not any(segment.output_spec.attention_layers for segment in segments):
                self._library.run(self._model, forward.struct, self._instruction_set)
                return forward.readouts()
            weights = AttentionWeights(segments, self._program)
            for _ in self._run_by_layer(forward, weights):
                pass
            return weights.attach(forward.readouts())

    def run_with_kv_exchange(self, segments: Sequence[Segment]) -> KVExchange:
        cache = self._cache.numpy()  # a torch call would wake torch's threads to compete with the kernels'
        with self._start(segments) as forward:
            weights = AttentionWeights(segments, self._program)
            for layer in self._run_by_layer(forward, weights):
                own = cache[forward.slots // c.PAGE, layer, :, :, forward.slots % c.PAGE]
                if received := (yield torch.from_numpy(own)):
                    slots, entries = received
                    cache[slots // c.PAGE, layer, :, :, slots % c.PAGE] = entries.numpy()
            return weights.attach(forward.readouts())

    def without_sublayers(self, sublayers: Collection[int]) -> Model:
        view = copy.copy(self)
        view._set_ops([compiled for compiled in self._ops if compiled.op.sublayer not in sublayers])
        read = {address for _, struct in view._ops if struct for address in (struct.weight, struct.extra)}
        view.weight_bytes = sum(constant.nbytes for constant in self._constants if constant.data_ptr() in read)
        return view

    def export_kv(self, slots: Int32Array) -> Tensor:
        return self._cache[slots // c.PAGE, :, :, :, slots % c.PAGE]

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        self._cache[slots // c.PAGE, :, :, :, slots % c.PAGE] = entries

    def _set_ops(self, compiled: list[_CompiledOp]) -> None:
        self._ops, self._model = compiled, self._model_struct(compiled)
        self._attention_ops = [op for op, _ in compiled if isinstance(op, ops.Attention)]
        self._between_attention = list(map(self._model_struct, _split_before(ops.Attention, compiled)))

    def _model_struct(self, compiled: list[_CompiledOp]) -> c.ModelStruct:
        """A copy of the model's struct that runs only these operations."""
        model, structs = c.ModelStruct.from_buffer_copy(self._model), [struct for _, struct in compiled if struct]
        model.ops, model.num_ops = (c.OpStruct * len(structs))(*structs), len(structs)
        return model

    def _run_by_layer(self, forward: CForwardPass, weights: AttentionWeights) -> Iterator[int]:
        """Runs the pass, and yields each layer's index before that layer's attention."""
        unsampled = c.PassStruct.from_buffer_copy(forward.struct)
        unsampled.num_output_rows = 0  # only the last call selects rows and samples
        for op, model in zip(self._attention_ops, self._between_attention, strict=False):
            self._library.run(model, unsampled, self._instruction_set)
            yield op.layer
            if weights.covers(op):
                with one_torch_thread():
                    qkv = forward.buffers.copy(op.input, slice(len(forward.slots)))
                    weights.add(op, qkv, partial(self._keys, op.layer))
        self._library.run(self._between_attention[-1], forward.struct, self._instruction_set)

    def _keys(self, layer: int, slots: Int32Array) -> Tensor:
        keys = self._cache.numpy()[slots // c.PAGE, layer, 0, :, slots % c.PAGE, : self._program.head_dim]
        return torch.from_numpy(keys)

    @contextmanager
    def _start(self, segments: Sequence[Segment]) -> Iterator[CForwardPass]:
        for segment in segments:
            self._program.check_segment(segment, self.num_kv_slots)
        activations = self._idle_activations.pop() if self._idle_activations else CActivations(self._program.widths)
        try:
            yield CForwardPass(segments, list(map(self._inputs, segments)), self._program, activations, self._threads)
        finally:
            self._idle_activations.append(activations)

    def _inputs(self, segment: Segment) -> np.ndarray:
        if segment.input_hidden_states is not None:
            return segment.input_hidden_states.float().numpy(force=True)
        assert self._embedding is not None
        return self._embedding[segment.tokens]

    def _compile(self, op: ops.Op) -> _CompiledOp:
        fields: dict[str, Any]
        match op:
            case ops.RMSNorm(input, output, weight):
                fields = {"input": input, "output": output, "weight": self._floats(weight)}
            case ops.Linear(input, output, weight, bias, accumulate):
                self._constants.append(packed := pack_weight(op.dequantized().weight, self._format, self._arena))
                fields = {"input": input, "output": output, "weight": packed.data_ptr(), "extra": self._floats(bias)}
                fields |= {"accumulate": accumulate, "format": FORMATS.index(self._format)}
                op = replace(op, weight=torch.empty(len(weight), 0), scales=None)
            case ops.RopeAndCache(name, layer, q_norm, k_norm):
                fields = {"input": name, "layer": layer, "weight": self._floats(q_norm), "extra": self._floats(k_norm)}
            case ops.Attention(input, output, layer, sliding_window):
                fields = {"input": input, "output": output, "layer": layer, "sliding_window": sliding_window or 0}
            case ops.SiluAndMul(input, output):
                fields = {"input": input, "output": output}
            case ops.CaptureHidden(input, layer):
                fields = {"input": input, "layer": layer}
            case ops.SelectRows(buffers, layer):
                fields = {"input": sum(1 << name for name in buffers), "layer": -1 if layer is None else layer}
            case ops.Collective():
                return _CompiledOp(op, None)
        return _CompiledOp(op, c.OpStruct(kind=_OP_KINDS.index(type(op)), **fields))

    def _floats(self, values: Tensor | None) -> int | None:
        """The address of a padded float32 copy."""
        if values is None:
            return None
        self._constants.append(torch.cat((values.float(), torch.zeros(-len(values) % PAIR, dtype=torch.float32))))
        return self._constants[-1].data_ptr()


class CTensorParallelModel(CModel):
    """One tensor-parallel rank on the C kernels. A pass makes one C call for the operations between two collectives."""

    def __init__(self, program: Program, format: str, num_kv_slots: int, threads: int) -> None:
        super().__init__(program, format, num_kv_slots, threads)
        parts = _split_before(ops.Collective, self._ops)
        self._collectives = [op for op, _ in self._ops if isinstance(op, ops.Collective)]
        self._selections = [[op for op, _ in part if isinstance(op, ops.SelectRows)] for part in parts]
        *self._parts, self._last_part = map(self._model_struct, parts)
        for op, _ in self._ops:
            if isinstance(op, ops.Linear) and op.output is Buffer.LOGITS:  # this rank has only some of the logits
                self._parts[-1].widths[Buffer.LOGITS] = len(op.weight)

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        first_layer = self._program.layers.start
        captured = {layer - first_layer for segment in segments for layer in segment.output_spec.aux_hidden_layers}
        with self._start(segments) as forward, one_torch_thread():
            struct = c.PassStruct.from_buffer_copy(forward.struct)
            # Nothing is sampled until the logits are whole.
            struct.sampling = (c.SamplingStruct * struct.num_output_rows)()
            for part, selections, collective in zip(self._parts, self._selections, self._collectives, strict=False):
                self._library.run(part, struct, self._instruction_set)
                if any(selection.unless_captured not in captured for selection in selections):
                    struct.rows = struct.num_output_rows
                if not struct.rows:
                    return forward.readouts()
                collective.run(forward.buffers.view(collective.buffer, struct.rows))
            struct.sampling = forward.struct.sampling
            self._library.run(self._last_part, struct, self._instruction_set)
            return forward.readouts()


def _split_before(kind: type[ops.Op], compiled: list[_CompiledOp]) -> list[list[_CompiledOp]]:
    cuts = [index for index, (op, _) in enumerate(compiled) if isinstance(op, kind)]
    return [compiled[start:stop] for start, stop in pairwise([0, *cuts, len(compiled)])]


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
