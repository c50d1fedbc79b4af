"""The check of a model as it loads: its last layer and its head on a small tree, against torch.

The kernels have passed on the example inputs by then, but Triton compiles them again for this model's sizes.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from outrider.platform.backends.triton.batch_shape import BatchShape
from outrider.platform.backends.triton.cuda_graphs import CudaGraphCache, relative_error
from outrider.platform.backends.triton.forward_pass import DeviceActivations, OpLauncher, PackedLinear
from outrider.platform.backends.triton.input_buffer import StagingBuffers, words_needed
from outrider.platform.backends.triton.kernel_dispatch import KernelDispatcher
from outrider.platform.backends.triton.kernels.example_inputs import ExampleInputs
from outrider.platform.backends.triton.kernels.registry import KERNELS
from outrider.platform.core.segments import OutputSpec, Segment, tree_mask
from outrider.platform.models import ops
from outrider.platform.models.ops import Buffer

_PARENTS = [-1, 0, 0, 2]
_TOLERANCE = {
    torch.float32: 0.01,
    torch.float16: 0.05,
    torch.bfloat16: 0.1,
}  # rounding gives far less, and a fault near 1


class _ComparingDispatcher(KernelDispatcher):
    """Compares each launch with its reference, since end to end a sharp softmax would magnify rounding."""

    def __init__(self, kernels: KernelDispatcher, tolerance: float) -> None:
        super().__init__()
        self._kernels, self._tolerance = kernels, tolerance

    def __call__(self, name: str, *arguments: Any) -> None:
        # An operation may work in place, so arguments at one address share a copy.
        clones = {part.data_ptr(): part.clone() for part in arguments if torch.is_tensor(part)}
        copies = [clones[part.data_ptr()] if torch.is_tensor(part) else part for part in arguments]
        self._kernels(name, *copies)
        KERNELS[name].reference(*arguments)
        pairs = zip(copies, arguments, strict=True)
        gaps = (relative_error(ours, theirs) for ours, theirs in pairs if torch.is_tensor(ours))
        if name not in self._kernels.replaced and not all(gap <= self._tolerance for gap in gaps):
            self._kernels.replace(name, AssertionError("it differs from torch at this model's sizes"))


def check_last_layer(launcher: OpLauncher, device: str, graphs: CudaGraphCache | None) -> None:
    """Replaces the kernels that fail, and tries a capture. It uses neither the model's cache nor other ranks."""
    program, kernels, dtype = launcher.program, launcher.kernels, launcher.cache.dtype
    last = [index for index, op in enumerate(launcher.device_ops) if isinstance(op, ops.CaptureHidden)][-2:] or [0]
    own = [op for op in launcher.device_ops[last[0] :] if not isinstance(op, ops.Collective)]
    rows, widths = len(_PARENTS), program.widths
    cache = launcher.cache.new_zeros(2, rows, program.num_kv_heads, program.head_dim)
    launcher = replace(launcher, device_ops=own, cache=cache.expand(len(program.layers), *cache.shape))

    slots, mask = np.arange(rows, dtype=np.int32), tree_mask(_PARENTS)
    inputs = ExampleInputs(device, dtype).normal(rows, widths[Buffer.HIDDEN])
    segments = [Segment((), (mask.sum(1) - 1).tolist(), slots, slots[:0], OutputSpec(range(rows)), mask, inputs)]
    shape, buffers = BatchShape.of(segments, 1), DeviceActivations(widths, device, dtype)
    staged = StagingBuffers(device, words_needed(shape, segments)).send(shape, segments, 1, ())
    buffers.get("inputs", rows).copy_(inputs)
    written = {Buffer.ATTENDED, program.output, *(op.output for op in own if isinstance(op, PackedLinear))}
    states = [buffers.get(name, rows) for name in sorted(written)]

    replace(launcher, kernels=_ComparingDispatcher(kernels, _TOLERANCE[dtype])).run(staged, buffers)
    if graphs:
        graphs.run(shape, partial(launcher.run, staged, buffers), lambda: (states, staged.results))
        graphs.clear()
