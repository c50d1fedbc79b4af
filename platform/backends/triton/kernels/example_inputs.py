"""Small ragged inputs for the kernels. The method of a kernel's name yields the arguments of several calls."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrider.platform.backends.triton.kernels.attention_metadata import AttentionMetadata
from outrider.platform.backends.triton.kernels.packed_weight import PackedWeight
from outrider.platform.backends.triton.kernels.rope import Rope
from outrider.platform.backends.triton.kernels.sampling_tensors import SamplerOutput, SamplingTensors
from outrider.platform.core.segments import LogitAdjustments, Mask, SamplingMetadata, Segment, block_mask, tree_mask

ExampleCalls = Iterator[tuple[Any, ...]]
_SLOTS = 512


class ExampleInputs:
    """Seeded inputs that leave torch's generator alone. With a model's head sizes, they check that model's kernels."""

    def __init__(self, device: str, dtype: torch.dtype, heads: int = 6, kv_heads: int = 2, dim: int = 24) -> None:
        self.device, self.dtype, self.heads, self.kv_heads, self.dim = device, dtype, heads, kv_heads, dim
        self._random = np.random.default_rng(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32)).to(self.device, dtype or self.dtype)

    def segment(self, context: int, rows: int, mask: Mask | None = None) -> Segment:
        """A segment with scattered slots. Each row's position is the number of other keys that it sees."""
        keys = self._random.permutation(_SLOTS)[: context + rows].astype(np.int32)
        positions = np.arange(rows) + context if mask is None else len(keys) - mask.shape[1] + mask.sum(1) - 1
        return Segment([0] * rows, positions.astype(np.int32), keys[context:], keys[:context], attention_mask=mask)

    def norm(self) -> ExampleCalls:
        for residual in (None, self.normal(3, 200)):
            yield self.normal(3, 200), self.normal(200), 1e-5, self.normal(3, 200), residual

    def swiglu(self) -> ExampleCalls:
        yield self.normal(3, 2 * 1100), self.normal(3, 1100)

    def rope_store(self) -> ExampleCalls:
        batch = AttentionMetadata.of([self.segment(300, 3), self.segment(0, 1)], self.device, spare=1)
        batch.slots[:4] = self._integers([7, 0, _SLOTS - 1, 40])
        inv_freq = 1e4 ** -torch.linspace(0, 1, self.dim // 2, device=self.device)
        for weight in ((None, None), (self.normal(self.dim), self.normal(self.dim))):
            yield *self._qkv_and_cache(batch), batch, Rope(inv_freq, 1.1, weight[0], weight[1], 1e-6)

    def attend(self) -> ExampleCalls:
        tree = tree_mask([-1, 0, 0, 1, 2, 2, 4])
        steps = [self.segment(130, 1), self.segment(0, 1)]
        ragged = [self.segment(5, 11), self.segment(60, 7, tree), self.segment(9, 6, block_mask([3, 6])), steps[1]]
        for segments, window, invariant in ((steps, None, False), (ragged, None, False), (ragged[1:2], 3, True)):
            batch = AttentionMetadata.of(segments, self.device, spare=1)
            out = self.normal(len(batch.slots), self.heads * self.dim)
            yield *self._qkv_and_cache(batch), batch, out, window, invariant

    def matmul(self) -> ExampleCalls:
        outputs, inputs = 80, 1040
        dense, bias = self.normal(outputs, inputs) / inputs**0.5, self.normal(outputs)
        fp8 = self.normal(outputs, 1024).cpu().to(torch.float8_e4m3fn)
        formats: list[tuple[int, Tensor, dict[str, Any]]] = [
            (1, dense, {}),
            (19, dense, {"bias": bias}),
            (3, dense, {"quantization": "int8"}),
            (3, dense, {"quantization": "int4", "bias": bias}),
            (3, fp8, {"scales": self.normal(outputs, 8) / inputs**0.5}),
        ]
        for rows, values, options in formats:
            weight = PackedWeight.pack(values, self.device, self.dtype, **options)
            yield self.normal(rows, weight.inputs), weight, self.normal(rows, outputs), "bias" in options
        weight = PackedWeight.pack(dense[:40, :200], self.device, self.dtype)
        yield self.normal(3, 200), weight, self.normal(3, 40), False, True

    def sample(self) -> ExampleCalls:
        size, key = 4500, 0xF234_5678_FFFF_FF00
        amounts = np.array([[9, 0, 0], [8, 1, 0.5], [-1, 1, 0]], np.float32)
        bitmasks = self._random.integers(0, 2**32, size // 32 + 1, np.uint32)
        adjustments = LogitAdjustments(np.array([3, 2500, 4400], np.int32), amounts, 1.3, bitmasks)
        plain = SamplingTensors.of([SamplingMetadata(), None, SamplingMetadata(0.8, key)], [size] * 3, self.device)
        yield self.normal(3, size), plain, SamplerOutput.zeros(3, self.device)
        rows = [
            SamplingMetadata(adjustments=adjustments),
            SamplingMetadata(2.5, key, 40, 0.9, adjustments=adjustments),
            None,
            SamplingMetadata(1.5, 5, min_p=0.05),
        ]
        sampling = SamplingTensors.of(rows, [size, size, size, 2100], self.device)
        out = SamplerOutput.zeros(4, self.device, 3, 2, logprob_stats=True)
        yield 2 * self.normal(4, size, dtype=torch.float32), sampling, out

    def _qkv_and_cache(self, batch: AttentionMetadata) -> tuple[Tensor, Tensor]:
        qkv = self.normal(len(batch.slots), (self.heads + 2 * self.kv_heads) * self.dim)
        return qkv, self.normal(2, _SLOTS, self.kv_heads, self.dim)

    def _integers(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)
