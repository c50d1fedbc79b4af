"""Draws for a head that scores only some of the target's tokens.

A back end keys noise and edits on a logit's column, which here is not the token's id. So draws that have either are
made on the host, as in `backends/readout.py`, but in numpy, which wakes no threads to compete with the kernels'.

The base of models that run another one, their body, and keep their cache in it.

A drafter's output head, cut to the tokens that are worth their cost. It still reads every token.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from outrider.platform.backends.torch.sampler import sample_logits
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.errors import InputError
from outrider.platform.core.files import refuse_newer_version
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Int32Array, LogitAdjustments, OutputSpec, Readout, SamplingMetadata, Segment
from outrider.platform.models.ops import Buffer, Linear, Op, Program

Floats = NDArray[np.float32]
_POSITIONS = 16  # whose noise is kept, since a tree draws each many times, and the next round draws it again


class ReducedVocab:
    def __init__(self, ids: Sequence[int], size: int) -> None:
        """`ids` ascend, and `size` is the target's whole vocabulary."""
        self._ids, self._size = np.array(ids, np.uint32), size
        self._columns = np.full(size, -1, np.int32)
        self._columns[self._ids] = np.arange(len(ids))
        self._tokens = list(ids)
        self._noise = lru_cache(_POSITIONS)(partial(_gumbel, ids=self._ids))

    def reduce_spec(self, want: OutputSpec) -> OutputSpec:
        """What the back end must give for `answer` to meet `want`."""
        if self._is_plain(want):
            return replace(want, vocab_size=self._allowed(want))
        return replace(want, sampling=(), logits=True)

    def expand_output(self, want: OutputSpec, readout: Readout) -> Readout:
        """The readout of a whole head whose other logits are -inf."""
        answer, ids = replace(readout, logits=None), self._tokens
        if readout.logits is None:
            answer.tokens = [[ids[column] if column >= 0 else -1 for column in row] for row in readout.tokens]
            answer.alternatives = [{ids[column]: log for column, log in row.items()} for row in readout.alternatives]
            return answer
        logits, allowed = readout.logits.numpy(force=True), self._allowed(want)
        if want.num_logprobs or want.logprob_stats:
            whole = sample_logits(self._widened(logits), want)
            return replace(
                whole,
                hidden_states=readout.hidden_states,
                aux_hidden_states=readout.aux_hidden_states,
                attention_weights=readout.attention_weights,
            )
        rows = zip(logits[:, :allowed], want.sampling, strict=False)
        drawn = [self._draw(row, draw, min(want.num_candidates, allowed)) for row, draw in rows]
        answer.tokens, answer.confidences = [tokens for tokens, _ in drawn], [sure for _, sure in drawn]
        answer.logits = self._widened(logits) if want.logits else None
        return answer

    def _is_plain(self, want: OutputSpec) -> bool:
        """Whether the back end can meet it from the columns alone."""
        return (
            not want.logits
            and bool(self._allowed(want))
            and not any(d.temperature or d.adjustments for d in want.sampling)
        )

    def _allowed(self, want: OutputSpec) -> int:
        return bisect_left(self._tokens, want.vocab_size or self._size)

    def _widened(self, logits: Floats) -> torch.Tensor:
        whole = np.full((len(logits), self._size), -np.inf, np.float32)
        whole[:, self._ids] = logits
        return torch.from_numpy(whole)

    def _draw(self, logits: Floats, draw: SamplingMetadata, choices: int) -> tuple[list[int], list[float]]:
        scores = self._edit(logits, draw.adjustments) if draw.adjustments else logits
        if not np.isfinite(peak := scores.max(initial=-np.inf)):
            return [-1], [0.0]
        if draw.temperature:
            gaps = scores - peak
            scores = gaps + draw.temperature * self._noise(draw.noise_key)[: len(gaps)]
            if (floor := _floor(gaps, draw)) > -np.inf:
                scores[gaps < floor] = -np.inf
        best = _best(scores, choices)
        weights = np.exp(scores - scores[best[0]])
        return self._ids[best].tolist(), (weights[best] / weights.sum()).tolist()

    def _edit(self, logits: Floats, edits: LogitAdjustments) -> Floats:
        columns = self._columns.take(edits.token_ids, mode="clip")
        inside = (edits.token_ids >= 0) & (edits.token_ids < self._size) & (columns >= 0) & (columns < len(logits))
        columns, (bias, repeated, penalty) = columns[inside], edits.amounts[inside].T
        edited, biased = logits.copy(), logits[columns] + bias
        discouraged = np.where(biased > 0, biased / edits.repetition_penalty, biased * edits.repetition_penalty)
        edited[columns] = np.where(repeated > 0, discouraged, biased) - penalty
        if edits.token_bitmask is not None:
            edited[edits.banned_mask(self._size)[self._ids[: len(logits)]]] = -np.inf
        return edited


def _best(scores: Floats, count: int) -> NDArray[np.intp]:
    """Best first, and the lower column wins a tie."""
    if count == 1:
        return scores.argmax(0, keepdims=True)
    contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]


def _gumbel(key: int, ids: NDArray[np.uint32]) -> Floats:
    high, low = divmod(key, 1 << 32)
    bits = _scramble(_scramble(ids + np.uint32(low)) ^ np.uint32(high))
    return -np.log(-np.log(((bits >> 9).astype(np.float32) + 0.5) * 2**-23))


def _scramble(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _floor(gaps: Floats, draw: SamplingMetadata) -> float:
    floor = np.partition(gaps, -draw.top_k)[-draw.top_k] if 0 < draw.top_k < len(gaps) else -np.inf
    if draw.top_p < 1:
        ordered = np.sort(gaps[gaps >= floor])[::-1]
        mass = np.exp(ordered / draw.temperature).cumsum()
        floor = ordered[np.count_nonzero(mass[:-1] < draw.top_p * mass[-1])]
    return max(floor, draw.temperature * np.log(draw.min_p)) if draw.min_p else floor


class WrappedModel(Model):
    def __init__(self, body: Model, vocabulary: int, token_ids: Sequence[int] | None = None) -> None:
        """It speaks the ids of the whole `vocabulary`, even if the body scores only these ascending `token_ids`."""
        self._body, self._reduced = body, ReducedVocab(token_ids, vocabulary) if token_ids else None
        self.vocab_size, self.max_model_len, self.num_kv_slots = vocabulary, body.max_model_len, body.num_kv_slots
        self.weight_bytes, self.slot_bytes, self.description = body.weight_bytes, body.slot_bytes, body.description

    def export_kv(self, slots: Int32Array) -> Tensor:
        return self._body.export_kv(slots)

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        self._body.import_kv(slots, entries)

    def _run_body(self, segments: Sequence[Segment]) -> list[Readout]:
        if not self._reduced:
            return self._body.run(segments)
        readouts = self._body.run(
            [replace(segment, output_spec=self._reduced.reduce_spec(segment.output_spec)) for segment in segments]
        )
        return [
            self._reduced.expand_output(s.output_spec, readout) for s, readout in zip(segments, readouts, strict=True)
        ]


FILE_NAME = "vocabulary.safetensors"
FORMAT_VERSION = 1
_FIX = "Make it with `outrider train draft-vocab-trimming`."


@dataclass(frozen=True)
class TrimmedVocab:
    ids: tuple[int, ...] = field(repr=False)  # ascending
    vocab_size: int  # of the whole head

    @classmethod
    def of(cls, setting: str | int, drafter: Checkpoint) -> "TrimmedVocab":
        """From `draft_vocabulary`: a file, the folder that holds one, or a number of the lowest ids."""
        if isinstance(setting, int):
            return cls(tuple(range(min(setting, drafter.vocab_size))), drafter.vocab_size)
        path = Path(setting) / FILE_NAME if Path(setting).is_dir() else Path(setting)
        try:
            with safe_open(path, "pt") as file:
                version, kept = (file.metadata() or {}).get("outrider_format"), file.get_tensor("kept")
        except (OSError, SafetensorError):
            raise InputError(f"draft_vocabulary: {path} is missing, or is not a draft vocabulary. {_FIX}") from None
        refuse_newer_version(path, version, FORMAT_VERSION)
        if version != str(FORMAT_VERSION):
            raise InputError(f"{path} has format version {version}, and this outrider reads {FORMAT_VERSION}. {_FIX}")
        if kept.shape != (drafter.vocab_size,):
            raise InputError(
                f"{path} was made for a drafter with {kept.numel():,} tokens, and {drafter.name} has "
                f"{drafter.vocab_size:,}. {_FIX}"
            )
        if kept.dtype != torch.bool or not kept.any():
            raise InputError(f"{path} marks no token as kept. {_FIX}")
        return cls(tuple(kept.nonzero()[:, 0].tolist()), drafter.vocab_size)

    def file_bytes(self) -> bytes:
        return save({"kept": np.isin(np.arange(self.vocab_size), self.ids)}, {"outrider_format": str(FORMAT_VERSION)})

    def fits(self, program: Program) -> bool:
        """A trained head may have a short vocabulary of its own, or parts that give no logits."""
        return program.widths[Buffer.LOGITS] == self.vocab_size

    def cut(self, program: Program) -> Program:
        return replace(program, widths=program.widths | {Buffer.LOGITS: len(self.ids)}, ops=self._cut(program.ops))

    def _cut(self, ops: Iterator[Op]) -> Iterator[Op]:
        rows = torch.tensor(self.ids)
        for op in ops:
            if isinstance(op, Linear) and op.output is Buffer.LOGITS:
                whole = op if op.scales is None else op.dequantized()
                yield replace(whole, weight=whole.weight[rows], bias=None if op.bias is None else op.bias[rows])
            else:
                yield op


class TrimmedModel(WrappedModel):
    """A model whose program was cut, in the ids of the whole vocabulary."""

    def __init__(self, model: Model, trim: TrimmedVocab) -> None:
        super().__init__(model, trim.vocab_size, trim.ids)
        self.description = f"{model.description}, a head of {len(trim.ids):,} tokens"

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        return self._run_body(segments)
