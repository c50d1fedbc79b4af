"""Activations at addresses that never change, which every graph of a model shares.

The operations as launches. Nothing here reads the device, or knows more of a pass than its shape.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from outrider.platform.backends.triton.input_buffer import InputBuffer, PassViews
from outrider.platform.backends.triton.kernel_dispatch import KernelDispatcher
from outrider.platform.backends.triton.kernels.packed_weight import PackedWeight
from outrider.platform.models import ops
from outrider.platform.models.ops import Buffer, Program


class DeviceActivations:
    def __init__(self, widths: dict[Buffer, int], device: str, dtype: torch.dtype, room: int = 0) -> None:
        """Each is made when it is first asked for, with `room` rows, or with as many as are asked for then."""
        self._widths, self._device, self._dtype, self._room = widths, device, dtype, room
        self._made: dict[Buffer | str, Tensor] = {}

    def get(self, name: Buffer | str, rows: int) -> Tensor:
        """A string names a further buffer as wide as HIDDEN."""
        if name not in self._made:
            width = self._widths[Buffer.HIDDEN if isinstance(name, str) else name]
            self._made[name] = torch.zeros(max(rows, self._room), width, device=self._device, dtype=self._dtype)
        return self._made[name][:rows]


MAX_SKINNY_ROWS = 16  # the most rows for which unquantised weights go to the Triton product, and not to cuBLAS


@dataclass(frozen=True)
class PackedLinear(ops.Op):
    """A `Linear` whose weight is packed for the matmul kernel."""

    input: Buffer
    output: Buffer
    weight: PackedWeight
    accumulate: bool


def op_to_device(op: ops.Op, device: str, dtype: torch.dtype, quantization: str | None) -> ops.Op:
    if isinstance(op, ops.Linear):
        weight = PackedWeight.pack(op.weight, device, dtype, bias=op.bias, scales=op.scales, quantization=quantization)
        return PackedLinear(op.input, op.output, weight, op.accumulate, sublayer=op.sublayer)
    moved: dict[str, Any] = {name: part.to(device, dtype) for name, part in vars(op).items() if torch.is_tensor(part)}
    return replace(op, **moved)


@dataclass(frozen=True)
class OpLauncher:
    program: Program  # with its embedding and frequencies on the device
    device_ops: Sequence[ops.Op]
    cache: Tensor  # [layers, 2, slots, kv_heads, head_dim]
    kernels: KernelDispatcher
    batch_invariant: bool

    def run(self, sheet: InputBuffer, buffers: DeviceActivations) -> None:
        for _ in self.by_layer(sheet, buffers):
            pass

    def by_layer(self, sheet: InputBuffer, buffers: DeviceActivations) -> Iterator[ops.Attention]:
        """Every step of the sheet, with a pause before each layer's attention."""
        shape, tokens = sheet.shape, sheet.tokens
        for index, step in enumerate(sheet.passes):
            hidden = buffers.get(Buffer.HIDDEN, len(tokens))
            if shape.has_input_hidden_states and not index:
                hidden.copy_(buffers.get("inputs", len(tokens)))
                if self.program.paired:
                    buffers.get(Buffer.NORMED, len(tokens)).copy_(buffers.get("paired", len(tokens)))
            else:
                assert self.program.embedding is not None
                torch.index_select(self.program.embedding, 0, tokens, out=hidden)
            yield from self._layers(
                step, buffers, sheet.output_rows if shape.selects_rows and not index else None, shape.aux_hidden_layers
            )
            if shape.num_candidates:
                self.kernels("sample", buffers.get(Buffer.LOGITS, shape.output_rows), step.sampling, step.sampled)
            if shape.chain_length > 1:
                tokens = step.sampled.tokens[:, 0].clamp_(min=0)  # any token will do after logits that are not finite

    def _layers(
        self, step: PassViews, buffers: DeviceActivations, wanted: Tensor | None, taps: tuple[int, ...]
    ) -> Iterator[ops.Attention]:
        program, launch, batch, rows = self.program, self.kernels, step.batch, len(step.batch.slots)
        residual: Tensor | None = None  # still to be added to HIDDEN, which the next norm does as it reads

        def at(name: Buffer | str) -> Tensor:
            """The buffer's rows, with any pending residual added."""
            nonlocal residual
            if name is Buffer.HIDDEN and residual is not None:
                buffers.get(name, rows).add_(residual)
                residual = None
            return buffers.get(name, rows)

        for op in self.device_ops:
            match op:
                case ops.RMSNorm(input, output, weight):
                    fused, residual = (residual, None) if input is Buffer.HIDDEN else (None, residual)
                    launch("norm", at(input), weight, program.rms_norm_eps, at(output), fused)
                case PackedLinear(input, Buffer.HIDDEN, packed, True) if not self._is_shard:
                    at(Buffer.HIDDEN)  # adds the previous residual, whose buffer is about to be overwritten
                    self._multiply(at(input), packed, residual := at("residual"), False)
                case PackedLinear(input, output, packed, accumulate):
                    self._multiply(at(input), packed, at(output), accumulate)
                case ops.Collective(name, run):
                    run(at(name))
                case ops.RopeAndCache(name, layer, q_norm_weight, k_norm_weight):
                    rope = program.inv_freq, program.rope_scale, q_norm_weight, k_norm_weight, program.rms_norm_eps
                    launch("rope_store", at(name), self.cache[layer], batch, *rope)
                case ops.Attention(input, output, layer, window):
                    yield op
                    launch("attend", at(input), self.cache[layer], batch, at(output), window, self.batch_invariant)
                case ops.SiluAndMul(input, output):
                    launch("swiglu", at(input), at(output))
                case ops.CaptureHidden(input, index) if program.capturable_layers[index] in taps:
                    at(f"tap {program.capturable_layers[index]}").copy_(at(input))
                case ops.SelectRows(names, index) if wanted is not None and (
                    index is None or program.capturable_layers[index] not in taps
                ):
                    if not len(wanted):
                        return
                    for whole in map(at, names):
                        whole[: len(wanted)] = whole.index_select(0, wanted)
                    rows, wanted = len(wanted), None
        at(Buffer.HIDDEN)

    @cached_property
    def _is_shard(self) -> bool:
        """If so, HIDDEN is summed over the ranks straight after each product, which must add to it itself."""
        return any(isinstance(op, ops.Collective) for op in self.device_ops)

    def _multiply(self, x: Tensor, weight: PackedWeight, out: Tensor, adds: bool) -> None:
        if (outputs := len(weight.values)) < out.shape[1]:  # one rank's share of the logits
            self._multiply(x, weight, share := out.new_empty(len(out), outputs), adds)
            out[:, :outputs] = share
            out[:, outputs:].zero_()
        elif len(x) <= MAX_SKINNY_ROWS or self.batch_invariant or weight.kind != "dense":
            self.kernels("matmul", x, weight, out, adds, self.batch_invariant)
        else:
            cublas_linear(x, weight, out, adds)


def cublas_linear(x: Tensor, weight: PackedWeight, out: Tensor, adds: bool) -> None:
    """cuBLAS is the faster once arithmetic is the limit. The order of its sums depends on the number of rows."""
    if adds:
        out.addmm_(x, weight.values.T)
        if weight.bias is not None:
            out += weight.bias
    elif weight.bias is None:
        torch.mm(x, weight.values.T, out=out)
    else:
        torch.addmm(weight.bias, x, weight.values.T, out=out)
