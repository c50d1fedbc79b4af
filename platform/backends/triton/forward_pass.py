"""Turns a program's operations into kernel launches over fixed buffers.

Nothing here reads the device or knows more of a pass than its `BatchShape`, so a CUDA graph can hold the launches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from outrider.platform.backends.torch.model import op_to_device
from outrider.platform.backends.triton.input_buffer import InputBuffer, PassViews
from outrider.platform.backends.triton.kernel_dispatch import KernelDispatcher
from outrider.platform.backends.triton.kernels.packed_weight import PackedWeight
from outrider.platform.backends.triton.kernels.rope import Rope
from outrider.platform.models import ops
from outrider.platform.models.ops import Buffer, Program


class DeviceActivations:
    """Activation buffers at addresses that never change, which all the graphs of a model share."""

    def __init__(self, widths: dict[Buffer, int], device: str, dtype: torch.dtype, min_rows: int = 0) -> None:
        """A buffer is allocated on its first use, with the rows of that use but at least `min_rows`."""
        self._widths, self._device, self._dtype, self._min_rows = widths, device, dtype, min_rows
        self._made: dict[Buffer | str, Tensor] = {}

    def get(self, name: Buffer | str, rows: int) -> Tensor:
        """A string names a further buffer as wide as HIDDEN."""
        if name not in self._made:
            width = self._widths[Buffer.HIDDEN if isinstance(name, str) else name]
            self._made[name] = torch.zeros(max(rows, self._min_rows), width, device=self._device, dtype=self._dtype)
        return self._made[name][:rows]


@dataclass(frozen=True)
class PackedLinear(ops.Op):
    """A `Linear` whose weight is packed for the matmul kernel."""

    input: Buffer
    output: Buffer
    weight: PackedWeight
    accumulate: bool


def pack_op(op: ops.Op, device: str, dtype: torch.dtype, quantization: str | None) -> ops.Op:
    if not isinstance(op, ops.Linear):
        return op_to_device(op, device, dtype)
    weight = PackedWeight.pack(op.weight, device, dtype, bias=op.bias, scales=op.scales, quantization=quantization)
    return PackedLinear(op.input, op.output, weight, op.accumulate, sublayer=op.sublayer)


@dataclass(frozen=True)
class OpLauncher:
    """Launches the kernels of a program whose weights are on the device."""

    program: Program  # with its embedding and frequencies on the device
    device_ops: Sequence[ops.Op]
    cache: Tensor  # [layers, 2, slots, kv_heads, head_dim]
    kernels: KernelDispatcher
    batch_invariant: bool

    def run(self, staged: InputBuffer, buffers: DeviceActivations) -> None:
        for _ in self.run_by_layer(staged, buffers):
            pass

    def run_by_layer(self, staged: InputBuffer, buffers: DeviceActivations) -> Iterator[ops.Attention]:
        """Launches every step of the staged pass, and yields each attention operation before it runs."""
        shape, tokens = staged.shape, staged.tokens
        captured = set(map(self.program.capturable_layers.index, shape.aux_hidden_layers))
        for index, step in enumerate(staged.passes):
            hidden = buffers.get(Buffer.HIDDEN, len(tokens))
            if shape.has_input_hidden_states and not index:
                hidden.copy_(buffers.get("inputs", len(tokens)))
                if self.program.paired:
                    buffers.get(Buffer.NORMED, len(tokens)).copy_(buffers.get("paired", len(tokens)))
            else:
                assert self.program.embedding is not None
                torch.index_select(self.program.embedding, 0, tokens, out=hidden)
            output_rows = staged.output_rows if shape.selects_rows and not index else None
            yield from self._layers(step, buffers, output_rows, captured)
            if shape.num_candidates:
                self.kernels("sample", buffers.get(Buffer.LOGITS, shape.output_rows), step.sampling, step.sampled)
            if shape.chain_length > 1:
                tokens = step.sampled.tokens[:, 0].clamp_(min=0)  # any token will do after logits that are not finite

    def _layers(
        self, step: PassViews, buffers: DeviceActivations, outputs: Tensor | None, captured: set[int]
    ) -> Iterator[ops.Attention]:
        """Launches one step. `outputs` are the rows to select, and `captured` counts layers as the operations do."""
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
                    rope = Rope(
                        program.inv_freq, program.rope_scale, q_norm_weight, k_norm_weight, program.rms_norm_eps
                    )
                    launch("rope_store", at(name), self.cache[layer], batch, rope)
                case ops.Attention(input, output, layer, window):
                    yield op
                    launch("attend", at(input), self.cache[layer], batch, at(output), window, self.batch_invariant)
                case ops.SiluAndMul(input, output):
                    launch("swiglu", at(input), at(output))
                case ops.CaptureHidden(input, layer) if layer in captured:
                    at(f"aux {program.capturable_layers[layer]}").copy_(at(input))
                case ops.SelectRows(names, layer) if outputs is not None and layer not in captured:
                    if not len(outputs):
                        return
                    for whole in map(at, names):
                        whole[: len(outputs)] = whole.index_select(0, outputs)
                    rows, outputs = len(outputs), None
        at(Buffer.HIDDEN)

    @cached_property
    def _is_shard(self) -> bool:
        """In a shard, an all-reduce of HIDDEN follows the product at once, so the residual cannot be deferred."""
        return any(isinstance(op, ops.Collective) for op in self.device_ops)

    def _multiply(self, x: Tensor, weight: PackedWeight, out: Tensor, accumulate: bool) -> None:
        if (outputs := len(weight.values)) < out.shape[1]:  # one rank's share of the logits
            self._multiply(x, weight, share := out.new_empty(len(out), outputs), accumulate)
            out[:, :outputs] = share
            out[:, outputs:].zero_()
        else:
            self.kernels("matmul", x, weight, out, accumulate, self.batch_invariant)
