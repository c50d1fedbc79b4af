"""A transformers model in training, which is written out as an ordinary checkpoint."""

import copy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from torch import Tensor

from outrider.platform import machine
from outrider.platform.config import DecoderConfig
from outrider.platform.errors import InputError
from outrider.platform.loading import plan_model
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.schema import option
from outrider.tuning.training.corpus import Corpus
from outrider.tuning.training.example import Text
from outrider.tuning.training.kind import Learner, TrainingOptions


@dataclass(frozen=True)
class StudentOptions(TrainingOptions):
    epochs: int = option(2, "Passes over the text", low=1)
    learning_rate: float = option(5e-5, "At its peak, from which it falls in a line to zero", low=0, high=10)
    precision: Literal["auto", "float32", "bfloat16"] = option("auto", "Of products. auto is bfloat16 where it is fast")


class Student(Learner):
    def __init__(self, options: StudentOptions, config: DecoderConfig, corpus: Corpus) -> None:
        from transformers import AutoModelForCausalLM  # which takes seconds to import

        from outrider.platform.backends.adapter_network import load_module

        super().__init__()
        self.source = source = Checkpoint(config.draft_source)
        plan_model(source, config, "draft")  # refuses what could not draft
        if source.is_fp8:
            raise InputError(f"{source.name} is stored in FP8, which cannot be trained. Use the 16-bit checkpoint.")
        self.device, self._stored = corpus.device, source.dtype
        fast = machine.computes_bfloat16(corpus.device)
        self._autocasts = options.precision == "bfloat16" or (options.precision == "auto" and fast)
        self.model: Any = load_module(AutoModelForCausalLM, source, torch.float32)

    def readable(self, text: Text) -> Tensor:
        """As far as its window reaches, and one more. As when it drafts, an id that it lacks is read as 0."""
        tokens = torch.tensor(text.tokens[: self.source.window + 1], device=self.device)
        return tokens.masked_fill(tokens >= self.source.vocabulary, 0)

    def logits(self, tokens: Tensor, first: int, **inputs: Tensor) -> Tensor:
        """Of the rows from `first` on."""
        with torch.autocast(self.device, torch.bfloat16, enabled=self._autocasts):
            output = self.model(input_ids=tokens[None], use_cache=False, logits_to_keep=len(tokens) - first, **inputs)
        return output.logits[0, first - len(tokens) :].float()

    def save(self, out: Path) -> None:
        """config.json comes last, so that no kill leaves half a checkpoint that looks whole."""
        with TemporaryDirectory(dir=out) as folder:
            copy.deepcopy(self.model).to(self._stored).save_pretrained(folder)
            if self.source.stock_tokenizer is not None:
                self.source.stock_tokenizer.save_pretrained(folder)
            for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == "config.json"):
                file.replace(out / file.name)
