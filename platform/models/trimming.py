"""A drafter's output head, cut to the tokens that are worth their cost. It still reads every token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from outrider.platform.errors import InputError
from outrider.platform.format_version import refuse_newer_version
from outrider.platform.model import Model
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.ops import Buffer, Matmul, Op, Program
from outrider.platform.models.wrapper import Wrapper
from outrider.platform.segments import Readout, Segment

FILE_NAME = "vocabulary.safetensors"
FORMAT_VERSION = 1
_FIX = "Make it with `outrider train draft-vocab-trimming`."


@dataclass(frozen=True)
class Trim:
    ids: tuple[int, ...] = field(repr=False)  # ascending
    size: int  # of the whole head

    @classmethod
    def of(cls, setting: str | int, drafter: Checkpoint) -> "Trim":
        """From `draft_vocabulary`: a file, the folder that holds one, or a number of the lowest ids."""
        if isinstance(setting, int):
            return cls(tuple(range(min(setting, drafter.vocabulary))), drafter.vocabulary)
        path = Path(setting) / FILE_NAME if Path(setting).is_dir() else Path(setting)
        try:
            with safe_open(path, "pt") as file:
                version, kept = (file.metadata() or {}).get("outrider_format"), file.get_tensor("kept")
        except (OSError, SafetensorError):
            raise InputError(f"draft_vocabulary: {path} is missing, or is not a draft vocabulary. {_FIX}") from None
        refuse_newer_version(path, version, FORMAT_VERSION)
        if version != str(FORMAT_VERSION):
            raise InputError(f"{path} has format version {version}, and this outrider reads {FORMAT_VERSION}. {_FIX}")
        if kept.shape != (drafter.vocabulary,):
            raise InputError(
                f"{path} was made for a drafter with {kept.numel():,} tokens, and {drafter.name} has "
                f"{drafter.vocabulary:,}. {_FIX}"
            )
        if kept.dtype != torch.bool or not kept.any():
            raise InputError(f"{path} marks no token as kept. {_FIX}")
        return cls(tuple(kept.nonzero()[:, 0].tolist()), drafter.vocabulary)

    def file_bytes(self) -> bytes:
        return save({"kept": np.isin(np.arange(self.size), self.ids)}, {"outrider_format": str(FORMAT_VERSION)})

    def fits(self, program: Program) -> bool:
        """A trained head may have a short vocabulary of its own, or parts that give no logits."""
        return program.widths[Buffer.LOGITS] == self.size

    def cut(self, program: Program) -> Program:
        return replace(program, widths=program.widths | {Buffer.LOGITS: len(self.ids)}, ops=self._cut(program.ops))

    def _cut(self, ops: Iterator[Op]) -> Iterator[Op]:
        rows = torch.tensor(self.ids)
        for op in ops:
            if isinstance(op, Matmul) and op.target is Buffer.LOGITS:
                whole = op if op.scales is None else op.widened()
                yield replace(whole, weight=whole.weight[rows], bias=None if op.bias is None else op.bias[rows])
            else:
                yield op


class TrimmedModel(Wrapper):
    """A model whose program was cut, in the ids of the whole vocabulary."""

    def __init__(self, model: Model, trim: Trim) -> None:
        super().__init__(model, trim.size, trim.ids)
        self.description = f"{model.description}, a head of {len(trim.ids):,} tokens"

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        return self._run_body(segments)
