"""The triton back end's model. A pass is one copy in, one graph, one copy out and one wait.

What a finished pass left in its buffers, as readouts.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from outrider.platform.backends.torch.attention_weights import AttentionWeights
from outrider.platform.backends.triton.batch_shape import CAPTURE_SIZES, BatchShape
from outrider.platform.backends.triton.cuda_graphs import CudaGraphCache, capture_on
from outrider.platform.backends.triton.forward_pass import DeviceActivations, OpLauncher, PackedLinear, op_to_device
from outrider.platform.backends.triton.input_buffer import (
    BufferAllocator,
    InputBuffer,
    StagingBuffers,
    copy_to_host_async,
    words_needed,
)
from outrider.platform.backends.triton.kernel_dispatch import checked_dispatcher
from outrider.platform.backends.triton.kernels.sampling_tensors import SamplerOutput
from outrider.platform.backends.triton.load_check import check_last_layer
from outrider.platform.core.model import KVExchange, Model
from outrider.platform.core.segments import DeviceChain, Int32Array, OutputSpec, PendingTokens, Readout, Segment
from outrider.platform.models.ops import Attention, Buffer, Program

STAGING_WORDS = 1 << 21  # about as many tokens of context in a pass. It doubles when that is too few


class TritonModel(Model):
    launches_chains = True

    @torch.no_grad()
    def __init__(
        self,
        program: Program,
        device: str,
        dtype: torch.dtype,
        quantization: str | None,
        capacity: int,
        invariant: bool = False,
    ) -> None:
        kernels = checked_dispatcher(device, dtype, program.num_heads, program.num_kv_heads, program.head_dim)
        placed = [op_to_device(op, device, dtype, quantization) for op in program.ops]
        weights = [op.weight for op in placed if isinstance(op, PackedLinear)]
        embedding = None if program.embedding is None else program.embedding.to(device, dtype)
        if embedding is not None and weights[-1].kind == "dense" and torch.equal(embedding, weights[-1].values):
            embedding = weights[-1].values
        program = replace(program, embedding=embedding, inv_freq=program.inv_freq.to(device, torch.float32))
        shape = (len(program.layers), 2, capacity, program.num_kv_heads, program.head_dim)
        network = OpLauncher(program, placed, torch.empty(0, device=device, dtype=dtype), kernels, invariant)

        capture = capture_on(device)
        self._graphs = CudaGraphCache(capture, kernels) if capture else None
        check_last_layer(network, device, self._graphs)  # while the cache's memory is still free
        self._cache = torch.empty(shape, device=device, dtype=dtype)
        self._program, self._device, self._network = program, device, replace(network, cache=self._cache)
        self._staging = StagingBuffers(device, STAGING_WORDS)
        self._buffers = DeviceActivations(program.widths, device, dtype, CAPTURE_SIZES[-1])

        self.vocab_size, self.max_model_len, self.num_kv_slots = (
            program.widths[Buffer.LOGITS],
            program.max_model_len,
            capacity,
        )
        self.weight_bytes, self.slot_bytes = sum(weight.nbytes for weight in weights), self._cache.nbytes // capacity
        traits = [
            f"triton ({'cuda' if device == 'cuda' else 'interpreted'})",
            str(dtype).removeprefix("torch."),
            *(f"{kind} weights" for kind in sorted({weight.kind for weight in weights} - {"dense"})),
            "CUDA graphs" if self._graphs and self._graphs.in_use else "no graphs",
            *(f"torch for {name}" for name in sorted(kernels.replaced)),
            *(["batch-invariant"] if invariant and not kernels.replaced else []),
        ]
        self.description = ", ".join(traits)

    @torch.no_grad()
    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        if not any(segment.output_spec.attention_layers for segment in segments):
            return collect_readouts(segments, *self._launch(segments), self._program)
        (sheet, buffers), weights = self._apart(segments), AttentionWeights(segments, self._program)
        for op in self._network.by_layer(sheet, buffers):
            self._weigh(weights, op, buffers, segments)
        return weights.attach(collect_readouts(segments, sheet, buffers, self._program))

    @torch.no_grad()
    def launch_chains(self, rollouts: Sequence[DeviceChain]) -> list[PendingTokens]:
        order = sorted(range(len(rollouts)), key=lambda index: -len(rollouts[index]))  # so that spare rows come last
        ordered = [rollouts[index] for index in order]
        sheet, _ = self._launch([rollout.segment for rollout in ordered], ordered)
        source = sheet.results.clamp(min=0)  # a copy, since the next pass overwrites the sheet
        copied, stride = copy_to_host_async(source), len(source) // len(sheet.passes)
        fetch = cache(lambda: copied().tolist())
        rows = {index: row for row, index in enumerate(order)}
        return [
            PendingTokens(source, range(rows[i], len(own) * stride, stride), fetch) for i, own in enumerate(rollouts)
        ]

    @torch.no_grad()
    def run_with_kv_exchange(self, segments: Sequence[Segment]) -> KVExchange:
        (sheet, buffers), weights = self._apart(segments), AttentionWeights(segments, self._program)
        slots = sheet.passes[0].batch.slots[: sum(map(len, segments))]
        for op in self._network.by_layer(sheet, buffers):
            layer = self._cache[op.layer].movedim(1, 0)
            if received := (yield layer[slots].cpu()):
                layer[self._indices(received[0])] = received[1].to(layer)
            self._weigh(weights, op, buffers, segments)
        return weights.attach(collect_readouts(segments, sheet, buffers, self._program))

    def export_kv(self, slots: Int32Array) -> Tensor:
        return self._cache.movedim(2, 0)[self._indices(slots)]

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        self._cache.movedim(2, 0)[self._indices(slots)] = entries.to(self._cache)

    def _launch(
        self, segments: Sequence[Segment], rollouts: Sequence[DeviceChain] = ()
    ) -> tuple[InputBuffer, DeviceActivations]:
        shape = self._shape(segments, rollouts)
        if (needed := words_needed(shape, segments)) > len(self._staging.words):
            if self._graphs:
                self._graphs.clear()
            self._staging = StagingBuffers(self._device, 2 * needed)
        buffers = self._buffers if shape.is_capturable else self._fresh_buffers()
        sheet = self._staging.send(shape, segments, self.vocab_size, rollouts)
        self._feed(segments, sheet, buffers)
        work = partial(self._network.run, sheet, buffers)
        if self._graphs and shape.is_capturable:
            self._graphs.run(shape, work, partial(self._outputs, segments, sheet))
        else:
            work()
        return sheet, buffers

    def _apart(self, segments: Sequence[Segment]) -> tuple[InputBuffer, DeviceActivations]:
        """A pass that pauses has memory of its own, so that others can run meanwhile."""
        shape, buffers = self._shape(segments), self._fresh_buffers()
        sheet = StagingBuffers(self._device, words_needed(shape, segments)).send(shape, segments, self.vocab_size, ())
        self._feed(segments, sheet, buffers)
        return sheet, buffers

    def _shape(self, segments: Sequence[Segment], rollouts: Sequence[DeviceChain] = ()) -> BatchShape:
        for segment in segments:
            self._program.check_segment(segment, self.num_kv_slots)
        if any(not 0 <= slot < self.num_kv_slots for rollout in rollouts for slot in rollout.slots.tolist()):
            raise ValueError("A rollout's slots are not all in this model's cache.")
        return BatchShape.of(segments, self.vocab_size, max(map(len, rollouts), default=1))

    def _feed(self, segments: Sequence[Segment], sheet: InputBuffer, buffers: DeviceActivations) -> None:
        if self._program.paired:
            inputs = torch.cat(
                [segment.input_hidden_states for segment in segments if segment.input_hidden_states is not None]
            )
            for name, half in zip(("inputs", "paired"), inputs.to(self._device).chunk(2, 1), strict=True):
                buffers.get(name, sheet.shape.rows)[: len(half)].copy_(half)
        elif sheet.shape.has_input_hidden_states:
            rows = buffers.get("inputs", sheet.shape.rows)
            if self._program.embedding is not None:  # for any segments that have only tokens
                torch.index_select(self._program.embedding, 0, sheet.tokens, out=rows)
            for segment, own in zip(
                segments, rows[: sum(map(len, segments))].split([*map(len, segments)]), strict=True
            ):
                if segment.input_hidden_states is not None:
                    own.copy_(segment.input_hidden_states)

    def _outputs(self, segments: Sequence[Segment], sheet: InputBuffer) -> tuple[list[Tensor], Tensor]:
        """What a replay must reproduce. Padding rows hold leftovers, and so do those of chains that ended early."""
        rows = {
            Buffer.QKV: sum(map(len, segments)),
            self._program.output: sum(len(s.output_spec.rows) for s in segments),
        }
        states = [
            self._buffers.get(name, count) for name, count in rows.items() if count and sheet.shape.chain_length == 1
        ]
        return states, sheet.results

    def _weigh(
        self, weights: AttentionWeights, op: Attention, buffers: DeviceActivations, segments: Sequence[Segment]
    ) -> None:
        if weights.wants(op):
            qkv = buffers.get(op.input, sum(map(len, segments)))
            weights.add(op, qkv, lambda slots: self._cache[op.layer, 0, self._indices(slots)])

    def _fresh_buffers(self) -> DeviceActivations:
        return DeviceActivations(self._program.widths, self._device, self._cache.dtype)

    def _indices(self, slots: Int32Array) -> Tensor:
        return torch.as_tensor(slots, dtype=torch.long, device=self._device)


def collect_readouts(
    segments: Sequence[Segment], sheet: InputBuffer, buffers: DeviceActivations, program: Program
) -> list[Readout]:
    """This is the pass's one wait for the device. If nothing was drawn, there is none."""
    shape, found, first, row = sheet.shape, [], 0, 0
    fetch = copy_to_host_async(sheet.results) if shape.num_candidates else None

    def copy(name: Buffer | str, rows: int, own: slice) -> Tensor:
        return buffers.get(name, rows)[own].to(torch.float32, copy=True)

    for segment in segments:
        want = segment.output_spec
        wanted, every = slice(first, first + len(want.rows)), slice(row, row + len(segment))
        found.append(
            Readout(
                logprob_stats=np.zeros((0, 4), np.float32) if want.logprob_stats else None,
                logits=copy(Buffer.LOGITS, shape.output_rows, wanted) if want.logits else None,
                hidden_states=copy(program.output, shape.output_rows, wanted) if want.hidden_states else None,
                aux_hidden_states={layer: copy(f"tap {layer}", shape.rows, every) for layer in want.aux_hidden_layers},
            )
        )
        first, row = wanted.stop, every.stop
    if fetch:
        wants = [segment.output_spec.clamped_to(program.widths[Buffer.LOGITS]) for segment in segments]
        _add_draws(found, wants, BufferAllocator(fetch()).sampler_output(shape))
    return found


def _add_draws(found: list[Readout], wants: list[OutputSpec], drawn: SamplerOutput) -> None:
    parts = drawn.tokens, drawn.confidences, drawn.alternatives, drawn.logprobs
    tokens, confidences, alternatives, logprobs = ([] if part is None else part.tolist() for part in parts)
    first = 0
    for readout, want in zip(found, wants, strict=True):
        own, first = slice(first, first + len(want.sampling)), first + len(want.rows)
        readout.tokens = [
            row[: want.num_candidates] if row[0] >= 0 else [-1] * want.num_candidates for row in tokens[own]
        ]
        readout.confidences = [row[: want.num_candidates] for row in confidences[own]]
        if count := want.num_logprobs:
            pairs = zip(alternatives[own], logprobs[own], strict=True)
            readout.alternatives = [dict(zip(ids[:count], values, strict=False)) for ids, values in pairs]
            readout.logprobs = [values[-1] for values in logprobs[own]]
        if want.logprob_stats and drawn.logprob_stats is not None:
            spreads = drawn.logprob_stats.numpy()[own]
            readout.logprob_stats, readout.processed_logprobs = spreads[:, :4].copy(), spreads[:, 4].tolist()
