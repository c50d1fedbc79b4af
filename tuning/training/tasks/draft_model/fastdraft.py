"""FastDraft's alignment step (Zafrir et al.): a draft model learns the target's distribution on the target's text."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.models.builder import check_native, lm_head_name
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingExample, TrainingText
from outrider.tuning.training.feature_task import WeightedMean
from outrider.tuning.training.features import FeatureDataset
from outrider.tuning.training.tasks.draft_model.base import DraftModelModule, FineTuningOptions
from outrider.tuning.training.teacher_forcing import TeacherForcedModel


@dataclass(frozen=True)
class Options(FineTuningOptions):
    """The options of `outrider train draft`."""

    loss: Literal["kl", "tvd", "ce"] = option("kl", "KL or total variation from the target, or CE on its tokens")


def check_target(options: Options, target: Checkpoint) -> tuple[int, ...]:
    if options.loss != "ce":
        check_native(target, f"loss={options.loss}", "Set loss=ce.")
    return ()


class FastDraftModule(DraftModelModule):
    """A draft model that is distilled from the target's final hidden states, or trained on its tokens alone."""

    head: Tensor  # the target's LM head, for the ids that both models have

    def __init__(self, options: Options, config: DecoderConfig, dataset: FeatureDataset) -> None:
        super().__init__(options, config, dataset)
        self._loss, target = options.loss, Checkpoint(config.model_source)
        unquantized = replace(config, quantization={"draft": "none"}, draft_vocabulary=None)
        self._untrained = TeacherForcedModel(unquantized, "draft")
        if options.loss != "ce":
            head = target.read(lm_head_name(target), target.vocab_size, target.config.hidden_size)
            dtype = torch.bfloat16 if self._autocasts else torch.float32
            self.register_buffer("head", head[: self.source.vocab_size].to(dtype), persistent=False)
        self._before: dict[str, WeightedMean] = {}

    def loss(self, example: TrainingExample) -> tuple[Tensor, int]:
        logits, reply = self._reply_logits(example.text)
        if self._loss == "ce" or not len(reply):
            return functional.cross_entropy(logits, reply, reduction="sum"), len(reply)
        ours = logits[:, : len(self.head)].log_softmax(-1)
        states = example.features.final_hidden_states[: len(reply)].to(self.head.dtype)
        theirs = (states @ self.head.T).float().log_softmax(-1)
        if self._loss == "tvd":
            return (ours.exp() - theirs.exp()).abs().sum() / 2, len(reply)
        return functional.kl_div(ours, theirs, reduction="sum", log_target=True), len(reply)

    def evaluate(self, example: TrainingExample) -> dict[str, WeightedMean]:
        logits, reply = self._reply_logits(example.text)
        if (key := example.text.key) not in self._before:
            self._before[key] = self._untrained_agreement(example.text)
        agreement = WeightedMean(int((logits.argmax(-1) == reply).sum()), len(reply))
        return {"agreement": agreement, "agreement_before": self._before[key]}

    def export(self, out: Path) -> dict[str, Any]:
        self.save(out)
        return {"draft": str(out)}

    def _untrained_agreement(self, text: TrainingText) -> WeightedMean:
        """How often the target's token was the draft model's first choice before training."""
        pairs = list(zip(self._untrained.greedy_tokens(text), text.reply, strict=False))
        return WeightedMean(sum(ours == theirs for ours, theirs in pairs), len(pairs))

    def _reply_logits(self, text: TrainingText) -> tuple[Tensor, Tensor]:
        """The logits for each token of the reply within the draft model's context, and those tokens."""
        tokens = self.input_ids(text)
        if not len(reply := tokens[text.prompt_length :]):
            return torch.empty(0, 1, device=self.device), reply
        return self.logits(tokens[:-1], text.prompt_length - 1), reply
