"""A pass's draws as the kernels read them, and the buffers for their results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from outrider.platform.core.segments import LogitAdjustments, SamplingMetadata

INTEGERS, REALS = 7, 4


@dataclass(frozen=True)
class SamplingTensors:
    """One for each row of logits. The tensors may be views of one buffer, at any alignment."""

    # int32 [rows, INTEGERS]: vocabulary, the noise key's low and high words, top-k, first edit, edits, and the first
    # word of `allowed` or -1. A vocabulary of 0 marks a padding row, or one with no draw.
    integers: Tensor
    floats: Tensor  # float32 [rows, REALS]: temperature, top-p, min-p, repetition
    adjusted_ids: Tensor  # int32: each row's `LogitAdjustments.ids`
    adjustment_amounts: Tensor  # float32 [edits, 3]
    token_bitmasks: Tensor  # int32: each row's `LogitAdjustments.allowed`
    # Which stages are launched, so a graph keeps them. True suits every draw; False spares a launch.
    adjusted: bool = True  # a row may have edits
    filtered: bool = True  # a row may have top-k, top-p or min-p

    @classmethod
    def of(
        cls, draws: Sequence[SamplingMetadata | None], vocabularies: Sequence[int], device: str = "cpu"
    ) -> "SamplingTensors":
        """In new buffers, with only the stages that these draws need."""
        edits = [draw.adjustments for draw in draws if draw and draw.adjustments]
        count = sum(len(edit.token_ids) for edit in edits) + 1
        words = sum(len(edit.token_bitmask) for edit in edits if edit.token_bitmask is not None) + 1
        host = cls(
            torch.zeros(len(draws), INTEGERS, dtype=torch.int32),
            torch.zeros(len(draws), REALS, dtype=torch.float32),
            torch.zeros(count, dtype=torch.int32),
            torch.zeros(count, 3, dtype=torch.float32),
            torch.zeros(words, dtype=torch.int32),
        )
        host.fill(draws, vocabularies)
        a, b, c, d, e = (tensor.to(device) for tensor in host._tensors())
        return cls(a, b, c, d, e, bool(edits), any(draw and is_filtered(draw) for draw in draws))

    def fill(self, draws: Sequence[SamplingMetadata | None], vocabularies: Sequence[int]) -> tuple[int, int]:
        """Describes the draws in buffers on the host, and pads the rest. Gives the edits and allowed words in use."""
        integers, reals, ids, amounts, allowed = (tensor.numpy() for tensor in self._tensors())
        integers[:] = 0
        edit = word = 0
        for row, (draw, size) in enumerate(zip(draws, vocabularies, strict=True)):
            if draw is None:
                continue
            count, bits = 0, -1
            if edits := draw.adjustments:
                count = len(edits.token_ids)
                ids[edit : edit + count], amounts[edit : edit + count] = edits.token_ids, edits.amounts
                if edits.token_bitmask is not None:
                    if 32 * len(edits.token_bitmask) < size:
                        raise ValueError("The allowed tokens must have a bit for each id.")
                    bits, word = word, word + len(edits.token_bitmask)
                    allowed[bits:word] = edits.token_bitmask.view(np.int32)
            low, high = np.array([draw.noise_key], "<u8").view("<i4")
            integers[row] = size, low, high, min(draw.top_k, size), edit, count, bits
            reals[row] = draw.temperature, draw.top_p, draw.min_p, edits.repetition_penalty if edits else 1
            edit += count
        return edit, word

    def read(self) -> list[tuple[int, int, SamplingMetadata]]:
        """Each row that has a draw, its vocabulary and the draw, back on the host. This waits for the device."""
        found = []
        for row, (integers, reals) in enumerate(zip(self.integers.tolist(), self.floats.tolist(), strict=True)):
            (size, low, high, top_k, edit, count, word), (temperature, top_p, min_p, repetition) = integers, reals
            if not size:
                continue
            ids, amounts = (
                part[edit : edit + count].numpy(force=True) for part in (self.adjusted_ids, self.adjustment_amounts)
            )
            bits = (
                None
                if word < 0
                else self.token_bitmasks[word : word + -(-size // 32)].numpy(force=True).view(np.uint32)
            )
            edits = LogitAdjustments(ids, amounts, repetition, bits) if count or word >= 0 else None
            key = low % 2**32 | high % 2**32 << 32
            found.append((row, size, SamplingMetadata(temperature, key, top_k, top_p, min_p, edits)))
        return found

    def _tensors(self) -> tuple[Tensor, ...]:
        return self.integers, self.floats, self.adjusted_ids, self.adjustment_amounts, self.token_bitmasks


@dataclass(frozen=True)
class SamplerOutput:
    """What `Readout` holds of each row, in contiguous tensors. What is None is not computed.

    Ranks past a row's vocabulary mean nothing, and neither does the rest of a row whose first token is -1.
    Of tied tokens the lower id ranks first, where `read_out` promises that only for the first rank.
    """

    tokens: Tensor  # int32 [rows, choices]
    confidences: Tensor  # float32 [rows, choices]
    alternatives: Tensor | None = None  # int32 [rows, alternatives]
    logprobs: Tensor | None = None  # float32 [rows, alternatives + 1]: theirs, and last the drawn token's
    logprob_stats: Tensor | None = None  # float32 [rows, 5]: `Readout.spreads`, and last the chance

    @classmethod
    def zeros(
        cls, rows: int, device: str, choices: int = 1, alternatives: int = 0, spread: bool = False
    ) -> "SamplerOutput":
        def matrix(width: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(rows, width, dtype=dtype, device=device)

        return cls(
            matrix(choices, torch.int32),
            matrix(choices),
            matrix(alternatives, torch.int32) if alternatives else None,
            matrix(alternatives + 1) if alternatives else None,
            matrix(5) if spread else None,
        )


def is_filtered(draw: SamplingMetadata) -> bool:
    return bool(draw.temperature and (draw.top_k or draw.top_p < 1 or draw.min_p))
