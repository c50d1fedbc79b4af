"""A pass's inputs and results, laid out in one run of 32-bit words so that one copy moves them.

The traffic between host and device: one copy in for a pass and one out, neither of which makes the host wait.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.platform.backends.triton.batch_shape import BatchShape
from outrider.platform.backends.triton.kernels.attention_metadata import COLUMNS, AttentionMetadata
from outrider.platform.backends.triton.kernels.sampling_tensors import INTEGERS, REALS, SamplerOutput, SamplingTensors
from outrider.platform.core.segments import DeviceChain, PendingTokens, SamplingMetadata, Segment

_ALIGNMENT = 4  # in words. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes


class PassViews(NamedTuple):
    batch: AttentionMetadata
    sampling: SamplingTensors
    sampled: SamplerOutput


class DeviceTokens(NamedTuple):
    """Tokens that are already on the device. The heap holds their rows at `start`, and then their places."""

    source: Tensor
    start: int
    size: int


class BufferAllocator:
    def __init__(self, words: Tensor) -> None:
        self._words, self.used = words, 0

    def take(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        start, size = self.used, math.prod(shape)
        self.used += size + -size % _ALIGNMENT
        return self._words[start : start + size].view(dtype).view(shape)

    def sampler_output(self, shape: BatchShape) -> SamplerOutput:
        rows, more = shape.output_rows, shape.num_logprobs
        return SamplerOutput(
            self.take(rows, shape.num_candidates),
            self.take(rows, shape.num_candidates, dtype=torch.float32),
            self.take(rows, more) if more else None,
            self.take(rows, more + 1, dtype=torch.float32) if more else None,
            self.take(rows, 5, dtype=torch.float32) if shape.logprob_stats else None,
        )


class InputBuffer:
    """Views of the words, on the host or on the device. Where each lies depends only on the shape.

    The results come first. Last is a heap for what has no fixed length: keys, masks and carried tokens.
    """

    def __init__(self, words: Tensor, shape: BatchShape) -> None:
        cut, room = BufferAllocator(words), max(shape.adjustment_capacity, 1)
        drawn = [cut.sampler_output(shape) for _ in range(shape.chain_length)]
        self.shape, self.results = shape, words[: cut.used]
        self.tokens, self.output_rows = cut.take(shape.rows), cut.take(shape.output_rows)
        tables = [
            (cut.take(rows), cut.take(rows), cut.take(shape.segments, COLUMNS))
            for rows in (shape.rows, *[shape.output_rows] * (shape.chain_length - 1))
        ]
        draws = [
            SamplingTensors(
                cut.take(shape.output_rows, INTEGERS),
                cut.take(shape.output_rows, REALS, dtype=torch.float32),
                cut.take(room),
                cut.take(room, 3, dtype=torch.float32),
                cut.take(room),
                bool(shape.adjustment_capacity),
                shape.filtered,
            )
            for _ in range(shape.chain_length)
        ]
        self.fixed, self.heap = cut.used, words[cut.used :]
        batches = [AttentionMetadata(*table, self.heap, self.heap.view(torch.uint8)) for table in tables]
        self.passes = list(map(PassViews, batches, draws, drawn))

    def write(
        self, segments: Sequence[Segment], vocabulary: int, source: Tensor | None
    ) -> tuple[int, DeviceTokens | None]:
        """Fills in the first step. Returns the words of the heap in use, and the tokens to take from `source`."""
        batch, draws, _ = self.passes[0]
        keys = sum(len(segment.key_slots) for segment in segments)
        _, cells = replace(batch, masks=batch.masks[4 * keys :]).fill(segments)
        batch.segments.numpy()[: len(segments), 4] += 4 * keys

        tokens, wanted, first = self.tokens.numpy(), self.output_rows.numpy(), 0
        chosen, rows, places, drawn, sizes = (
            list[int](),
            list[int](),
            list[int](),
            list[SamplingMetadata | None](),
            list[int](),
        )
        tokens[:], wanted[:], self.results.numpy()[:] = 0, 0, 0
        for segment in segments:
            known, want, end = (
                segment.tokens if segment.input_hidden_states is None else (),
                segment.output_spec,
                first + len(segment),
            )
            if isinstance(known, PendingTokens) and known.source is source:
                rows += range(end - len(known.indices), end)
                places += known.indices
                known = known.host_tokens
            tokens[first : first + len(known)] = known
            chosen += [first + row for row in want.rows]
            drawn += want.sampling or [None] * len(want.rows)
            sizes += [min(want.vocab_size or vocabulary, vocabulary)] * len(want.rows)
            first = end
        if tokens.view(np.uint32).max() >= vocabulary:  # on a device, that would end the process
            raise ValueError("A segment has a token that this model lacks.")
        wanted[: len(chosen)] = chosen
        if self.shape.num_candidates:
            draws.fill(drawn, sizes)
        used = keys + -(-cells // 4)
        self.heap.numpy()[used : used + 2 * len(rows)] = rows + places
        return used + 2 * len(rows), None if source is None else DeviceTokens(source, used, len(rows))

    def write_chains(self, rollouts: Sequence[DeviceChain], vocabulary: int, used: int) -> int:
        """Fills in the other steps, which share one list of each one's keys. The longest rollouts must come first."""
        heap, starts = self.heap.numpy(), []
        for rollout in rollouts:
            keys = np.concatenate((rollout.segment.key_slots, rollout.slots))
            heap[used : used + len(keys)] = keys
            starts.append(used)
            used += len(keys)
        for step, (batch, draws, _) in enumerate(self.passes[1:], 1):
            positions, slots, table = (part.numpy() for part in (batch.positions, batch.slots, batch.segments))
            positions[:], slots[:], table[:] = 0, -1, 0
            going = [rollout for rollout in rollouts if len(rollout) > step]
            for row, rollout in enumerate(going):
                positions[row], slots[row] = rollout.segment.positions[-1] + step, rollout.slots[step - 1]
                table[row] = row, 1, starts[row], len(rollout.segment.key_slots) + step, 0, 0
            sizes = [min(rollout.segment.output_spec.vocab_size or vocabulary, vocabulary) for rollout in going]
            draws.fill([rollout.sampling[step - 1] for rollout in going], sizes)
        return used


def words_needed(shape: BatchShape, segments: Sequence[Segment]) -> int:
    """An upper bound."""
    each = 2 * (shape.num_candidates + shape.num_logprobs) + INTEGERS + REALS + COLUMNS + 16
    fixed = shape.chain_length * (shape.rows * each + 5 * shape.adjustment_capacity + 32 * _ALIGNMENT)
    keys = sum(len(segment.key_slots) for segment in segments)
    cells = sum(segment.attention_mask.size for segment in segments if segment.attention_mask is not None)
    return fixed + keys * min(shape.chain_length, 2) + cells // 4


_SHEETS = 512


class StagingBuffers:
    """A pinned buffer, and its twin on the device. Graphs hold the second's address."""

    def __init__(self, device: str, words: int) -> None:
        self.host = torch.empty(words, dtype=torch.int32, pin_memory=device == "cuda")
        self.words = torch.zeros(words, dtype=torch.int32, device=device)
        self._sheets = lru_cache(_SHEETS)(partial(_sheets, self.host, self.words))
        self._until_sent: Callable[[], None] = lambda: None

    def send(
        self, shape: BatchShape, segments: Sequence[Segment], vocabulary: int, further: Sequence[DeviceChain]
    ) -> InputBuffer:
        """Returns the device's copy."""
        host, sheet = self._sheets(shape)
        sources = (segment.tokens.source for segment in segments if isinstance(segment.tokens, PendingTokens))
        source = next((source for source in sources if source.device == self.words.device), None)
        self._until_sent()  # at once, unless the last pass gave nothing that anyone waited for
        used, carried = host.write(segments, vocabulary, source)
        if shape.chain_length > 1:
            used = host.write_chains(further, vocabulary, used)
        self.words[: host.fixed + used].copy_(self.host[: host.fixed + used], non_blocking=True)
        self._until_sent = _mark(self.words)
        if carried:
            rows, places = sheet.heap[carried.start : carried.start + 2 * carried.size].view(2, -1)
            sheet.tokens[rows] = carried.source[places]
        return sheet


def copy_to_host_async(results: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. What it returns waits for that, and gives it."""
    copy = torch.empty(len(results), dtype=results.dtype, pin_memory=results.is_cuda)
    copy.copy_(results, non_blocking=True)
    until_copied = _mark(results)

    def fetch() -> Tensor:
        until_copied()
        return copy

    return fetch


def _mark(tensor: Tensor) -> Callable[[], None]:
    """What it returns waits until the tensor's device has done all that it was given so far."""
    return torch.cuda.current_stream().record_event().synchronize if tensor.is_cuda else lambda: None


def _sheets(host: Tensor, words: Tensor, shape: BatchShape) -> tuple[InputBuffer, InputBuffer]:
    return InputBuffer(host, shape), InputBuffer(words, shape)
