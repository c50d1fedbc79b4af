"""Every kernel, with its twin and the inputs on which the two are compared."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor

from outrider.platform.kernels.attention import attend, attend_twin
from outrider.platform.kernels.matmul import matmul, matmul_twin
from outrider.platform.kernels.norm import norm, norm_twin
from outrider.platform.kernels.rope import rope_store, rope_store_twin
from outrider.platform.kernels.samples import Calls, Samples
from outrider.platform.kernels.sampling import sample, sample_twin
from outrider.platform.kernels.swiglu import swiglu, swiglu_twin

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Kernel:
    launch: Callable[..., None]
    twin: Callable[..., None]  # with the same signature. It is never batch-invariant
    calls: Callable[[Samples], Calls]
    twin_waits: bool  # whether the twin reads the device on the host, so that no graph can hold it

    def compare(self, *arguments: Any) -> None:
        """Calls both, and raises AssertionError unless every tensor among the arguments ends up alike."""
        copies = deepcopy(arguments)
        self.launch(*arguments)
        self.twin(*copies)
        for ours, theirs in zip(_tensors(arguments), _tensors(copies), strict=True):
            tolerance = _TOLERANCES.get(ours.dtype, 0)
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)

    def check(self, samples: Samples) -> None:
        for arguments in self.calls(samples):
            self.compare(*arguments)


KERNELS = {
    "norm": Kernel(norm, norm_twin, Samples.norm, twin_waits=False),
    "matmul": Kernel(matmul, matmul_twin, Samples.matmul, twin_waits=False),
    "rope_store": Kernel(rope_store, rope_store_twin, Samples.rope_store, twin_waits=True),
    "attend": Kernel(attend, attend_twin, Samples.attend, twin_waits=True),
    "swiglu": Kernel(swiglu, swiglu_twin, Samples.swiglu, twin_waits=False),
    "sample": Kernel(sample, sample_twin, Samples.sample, twin_waits=True),
}


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif is_dataclass(value):
            yield from _tensors(vars(value).values())
