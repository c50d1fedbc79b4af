"""The C back end: a whole pass, with its draws, in one call. Activations, sums and the cache are float32.

One rank of several on the C back end. A pass is a call for each leg between two collectives.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress, pairwise
from typing import Any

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
from outrider.platform.models.ops import Buffer, Program, check_segment

_KINDS = [
    ops.RMSNorm,
    ops.Linear,
    ops.RopeAndCache,
    ops.Attention,
    ops.SiluAndMul,
    ops.CaptureHidden,
    ops.SelectRows,
]  # as Kind in native.h


class CModel(Model):
    def __init__(self, program: Program, format: str, capacity: int, threads: int) -> None:
        self._library = c.load_library()
        self._instruction_set = self._library.instruction_set()
        self._program, self._format, self._threads = program, format, threads
        self._arena = WeightArena()
        self._constants: list[Tensor] = []  # C holds only their addresses
        self._embedding = None if program.embedding is None else NumpyEmbedding(program.embedding)

        dim = _round_up(program.head_dim, 16)
        shape = (_round_up(capacity, c.PAGE) // c.PAGE, len(program.layers), 2, program.num_kv_heads, c.PAGE, dim)
        self._cache = mmap_zeros(4 * int(np.prod(shape))).view(torch.float32).view(shape)
        self._idle = [CActivations(program.widths)]  # a pass that pauses takes a set, so that others can run meanwhile

        compiled = [self._compile(op) for op in program.ops]
        self._model = c.ModelStruct(
            ops=(c.OpStruct * len(compiled))(*compiled),
            op_count=len(compiled),
            layers=len(program.layers),
            heads=program.num_heads,
            kv_heads=program.num_kv_heads,
            head_dim=program.head_dim,
            cache_dim=dim,
            cache=self._cache.data_ptr(),
            frequencies=self._floats(program.inv_freq),
            widths=tuple(program.widths[name] for name in Buffer),
            strides=self._idle[0].strides,
            epsilon=program.rms_norm_eps,
            rope_scale=program.rope_scale,
        )
        self._cut_at_attention(compiled)
        self.vocab_size, self.max_model_len, self.num_kv_slots = (
            program.widths[Buffer.LOGITS],
            program.max_model_len,
            capacity,
        )
        self.weight_bytes = sum(constant.nbytes for constant in self._constants)
        self.slot_bytes = self._cache[0].nbytes // c.PAGE
        self.description = f"c ({self._instruction_set}), {format}, {threads} threads"

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        with self._start(segments) as work:
            if not any(segment.output_spec.attention_layers for segment in segments):
                self._library.run(self._model, work.structure, self._instruction_set)
                return work.readouts()
            weights = AttentionWeights(segments, self._program)
            for _ in self._by_layer(work, weights):
                pass
            return weights.attach(work.readouts())

    def run_with_kv_exchange(self, segments: Sequence[Segment]) -> KVExchange:
        cache = self._cache.numpy()  # a torch call would wake torch's threads to compete with the kernels'
        with self._start(segments) as work:
            weights = AttentionWeights(segments, self._program)
            for layer in self._by_layer(work, weights):
                own = cache[work.slots // c.PAGE, layer, :, :, work.slots % c.PAGE]
                if received := (yield torch.from_numpy(own)):
                    slots, entries = received
                    cache[slots // c.PAGE, layer, :, :, slots % c.PAGE] = entries.numpy()
            return weights.attach(work.readouts())

    def without_sublayers(self, sublayers: Collection[int]) -> Model:
        every, view = self._model.ops[: self._model.op_count], copy.copy(self)
        compiled = list(compress(every, ops.runs_without(sublayers, (_KINDS[op.kind] for op in every))))
        view._model = with_ops(self._model, compiled)
        view._cut_at_attention(compiled)
        read = {address for op in compiled for address in (op.weight, op.extra)}
        view.weight_bytes = sum(constant.nbytes for constant in self._constants if constant.data_ptr() in read)
        return view

    def export_kv(self, slots: Int32Array) -> Tensor:
        return self._cache[slots // c.PAGE, :, :, :, slots % c.PAGE]

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        self._cache[slots // c.PAGE, :, :, :, slots % c.PAGE] = entries

    def _cut_at_attention(self, compiled: list[c.OpStruct]) -> None:
        cuts = [index for index, op in enumerate(compiled) if _KINDS[op.kind] is ops.Attention]
        self._legs = [with_ops(self._model, compiled[a:b]) for a, b in pairwise([0, *cuts, len(compiled)])]
        self._attends = [ops.Attention(compiled[cut].layer, compiled[cut].window or None) for cut in cuts]

    def _by_layer(self, work: CForwardPass, weights: AttentionWeights) -> Iterator[int]:
        """Runs the pass, with a pause before each layer's attention."""
        undrawn = c.PassStruct.from_buffer_copy(work.structure)
        undrawn.wanted_count = 0  # only the last leg narrows, and has logits to draw from
        for op, leg in zip(self._attends, self._legs, strict=False):
            self._library.run(leg, undrawn, self._instruction_set)
            yield op.layer
            if weights.wants(op):
                with one_torch_thread():
                    weights.add(op, work.copy(Buffer.QKV), partial(self._keys, op.layer))
        self._library.run(self._legs[-1], work.structure, self._instruction_set)

    def _keys(self, layer: int, slots: Int32Array) -> Tensor:
        return torch.from_numpy(
            self._cache.numpy()[slots // c.PAGE, layer, 0, :, slots % c.PAGE, : self._program.head_dim]
        )

    @contextmanager
    def _start(self, segments: Sequence[Segment]) -> Iterator[CForwardPass]:
        for segment in segments:
            check_segment(segment, self._program, self.num_kv_slots)
        buffers = self._idle.pop() if self._idle else CActivations(self._program.widths)
        try:
            yield CForwardPass(
                segments, [self._inputs(segment) for segment in segments], self._program, buffers, self._threads
            )
        finally:
            self._idle.append(buffers)

    def _inputs(self, segment: Segment) -> np.ndarray:
        if segment.input_hidden_states is not None:
            return segment.input_hidden_states.float().numpy(force=True)
        if self._embedding is None:
            raise ValueError("A stage after the first takes hidden rows, not tokens.")
        return self._embedding[segment.tokens]

    def _compile(self, op: ops.Op) -> c.OpStruct:
        fields: dict[str, Any] = {}
        match op:
            case ops.RMSNorm(gains):
                fields = {"weight": self._floats(gains)}
            case ops.Linear(source, target, _, bias, adds):
                self._constants.append(packed := pack_weight(op.dequantized().weight, self._format, self._arena))
                fields = {"source": source, "target": target, "accumulate": adds, "format": FORMATS.index(self._format)}
                fields |= {"weight": packed.data_ptr(), "extra": self._floats(bias)}
            case ops.RopeAndCache(layer, query_gains, key_gains):
                fields = {"layer": layer, "weight": self._floats(query_gains), "extra": self._floats(key_gains)}
            case ops.Attention(layer, window):
                fields = {"layer": layer, "window": window or 0}
            case ops.CaptureHidden(layer):
                fields = {"layer": layer}
            case ops.SelectRows(layer):
                fields = {"layer": -1 if layer is None else layer}
        return c.OpStruct(kind=_KINDS.index(type(op)), **fields)

    def _floats(self, values: Tensor | None) -> int | None:
        if values is None:
            return None
        self._constants.append(torch.cat((values.float(), torch.zeros(-len(values) % PAIR, dtype=torch.float32))))
        return self._constants[-1].data_ptr()


def with_ops(model: c.ModelStruct, compiled: list[c.OpStruct]) -> c.ModelStruct:
    part = c.ModelStruct.from_buffer_copy(model)
    part.ops, part.op_count = (c.OpStruct * len(compiled))(*compiled), len(compiled)
    return part


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


class CTensorParallelModel(CModel):
    def __init__(self, program: Program, format: str, capacity: int, threads: int) -> None:
        self._collectives: list[ops.Collective] = []
        self._narrows: list[list[ops.SelectRows]] = [[]]  # of each leg
        self._cuts, self._head_width = [0], 0
        super().__init__(replace(program, ops=self._own(program.ops)), format, capacity, threads)
        ends = pairwise([*self._cuts, self._model.op_count])
        *self._parts, self._last = (with_ops(self._model, self._model.ops[start:stop]) for start, stop in ends)
        if self._head_width:
            self._parts[-1].widths[Buffer.LOGITS] = self._head_width

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        tapped = {
            layer - self._program.layers.start
            for segment in segments
            for layer in segment.output_spec.aux_hidden_layers
        }
        with self._start(segments) as work, one_torch_thread():
            leg = c.PassStruct.from_buffer_copy(work.structure)
            leg.draws = (c.SamplingStruct * leg.wanted_count)()  # none until the logits are whole
            for part, narrows, collective in zip(self._parts, self._narrows, self._collectives, strict=False):
                self._library.run(part, leg, self._instruction_set)
                if any(narrow.unless_captured not in tapped for narrow in narrows):
                    leg.rows = leg.wanted_count
                if not leg.rows:
                    return work.readouts()
                collective.run(work.view(collective.buffer, leg.rows))
            leg.draws = work.structure.draws
            self._library.run(self._last, leg, self._instruction_set)
            return work.readouts()

    def _own(self, every: Iterator[ops.Op]) -> Iterator[ops.Op]:
        """The operations that C runs. It notes where the others fall."""
        for index, op in enumerate(every):
            match op:
                case ops.Collective():
                    self._cuts.append(index - len(self._collectives))
                    self._collectives.append(op)
                    self._narrows.append([])
                    continue
                case ops.SelectRows():
                    self._narrows[-1].append(op)
                case ops.Linear(output=Buffer.LOGITS):
                    self._head_width = len(op.weight)
            yield op
