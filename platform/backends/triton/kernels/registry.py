"""Every kernel, with its torch reference and the inputs on which the two are compared."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor

from outrider.platform.backends.triton.kernels.activation import swiglu, swiglu_reference
from outrider.platform.backends.triton.kernels.attention import attend, attend_reference
from outrider.platform.backends.triton.kernels.example_inputs import ExampleCalls, ExampleInputs
from outrider.platform.backends.triton.kernels.matmul import matmul, matmul_reference
from outrider.platform.backends.triton.kernels.norm import norm, norm_reference
from outrider.platform.backends.triton.kernels.rope import rope_store, rope_store_reference
from outrider.platform.backends.triton.kernels.sampler import sample, sample_reference

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class KernelSpec:
    """A kernel's launcher, its reference and its example inputs."""

    launch: Callable[..., None]
    reference: Callable[..., None]  # with the same signature. It is never batch-invariant
    examples: Callable[[ExampleInputs], ExampleCalls]
    reference_syncs: bool  # whether the reference reads the device on the host, so that no graph can hold it

    def compare(self, *arguments: Any) -> None:
        """Calls both, and raises AssertionError unless every tensor among the arguments ends up alike."""
        copies = deepcopy(arguments)
        self.launch(*arguments)
        self.reference(*copies)
        for ours, theirs in zip(_tensors(arguments), _tensors(copies), strict=True):
            tolerance = _TOLERANCES.get(ours.dtype, 0)
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)

    def check(self, examples: ExampleInputs) -> None:
        for arguments in self.examples(examples):
            self.compare(*arguments)


KERNELS = {
    "norm": KernelSpec(norm, norm_reference, ExampleInputs.norm, reference_syncs=False),
    "matmul": KernelSpec(matmul, matmul_reference, ExampleInputs.matmul, reference_syncs=False),
    "rope_store": KernelSpec(rope_store, rope_store_reference, ExampleInputs.rope_store, reference_syncs=True),
    "attend": KernelSpec(attend, attend_reference, ExampleInputs.attend, reference_syncs=True),
    "swiglu": KernelSpec(swiglu, swiglu_reference, ExampleInputs.swiglu, reference_syncs=False),
    "sample": KernelSpec(sample, sample_reference, ExampleInputs.sample, reference_syncs=True),
}


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif is_dataclass(value):
            yield from _tensors(vars(value).values())
