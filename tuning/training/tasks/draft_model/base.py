"""The base of the tasks that fine-tune a draft model, and export it as an ordinary transformers checkpoint."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from outrider.platform.backends.loader import plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.profiling import machine
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingText
from outrider.tuning.training.feature_task import TrainingOptions, TrainModule
from outrider.tuning.training.features import FeatureDataset


@dataclass(frozen=True)
class FineTuningOptions(TrainingOptions):
    """The options for fine-tuning a whole draft model."""

    epochs: int = option(2, "Passes over the training texts", low=1)
    learning_rate: float = option(5e-5, "The peak learning rate, which decays linearly to zero", low=0, high=10)
    precision: Literal["auto", "float32", "bfloat16"] = option("auto", "Of matmuls; auto is bfloat16 where it is fast")


class DraftModelModule(TrainModule):
    """The model that `--draft` names, with float32 weights that are all trained."""

    def __init__(self, options: FineTuningOptions, config: DecoderConfig, dataset: FeatureDataset) -> None:
        from transformers import AutoModelForCausalLM  # which takes seconds to import

        from outrider.platform.backends.hf.hooked_module import load_module

        super().__init__()
        self.source = source = Checkpoint(config.draft_source)
        plan_model(source, config, "draft")  # refuses what could not draft
        if source.is_fp8:
            raise InputError(f"{source.name} is stored in FP8, which cannot be trained. Use the 16-bit checkpoint.")
        self.device, self._stored = dataset.device, source.dtype
        fast = machine.computes_bfloat16(dataset.device)
        self._autocasts = options.precision == "bfloat16" or (options.precision == "auto" and fast)
        self.model: Any = load_module(AutoModelForCausalLM, source, torch.float32)

    def input_ids(self, text: TrainingText) -> Tensor:
        """The text's first `max_model_len` + 1 tokens. As in drafting, an id that the model lacks is read as 0."""
        tokens = torch.tensor(text.tokens[: self.source.max_model_len + 1], device=self.device)
        return tokens.masked_fill(tokens >= self.source.vocab_size, 0)

    def logits(self, tokens: Tensor, first: int, **inputs: Tensor) -> Tensor:
        """Returns the logits of the rows from `first` on."""
        with torch.autocast(self.device, torch.bfloat16, enabled=self._autocasts):
            output = self.model(input_ids=tokens[None], use_cache=False, logits_to_keep=len(tokens) - first, **inputs)
        return output.logits[0, first - len(tokens) :].float()

    def save(self, out: Path) -> None:
        copy.deepcopy(self.model).to(self._stored).save_pretrained(out)
        if self.source.hf_tokenizer is not None:
            self.source.hf_tokenizer.save_pretrained(out)
