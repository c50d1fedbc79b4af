"""Scores with a sequence classifier or a cross-encoder, through transformers."""

from collections.abc import Iterator, Mapping

import torch
from transformers import AutoModelForSequenceClassification

from outrider.platform.backends.hf.hooked_module import load_module
from outrider.platform.backends.loader import ModelPlan, prepare_torch, weight_format
from outrider.platform.backends.torch.model import describe_torch_backend
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.models.reward.formats import RewardModelSpec
from outrider.platform.models.reward.model_scorer import EncodedInput, ModelScorer
from outrider.platform.models.reward.scorer import ScorerOutput
from outrider.platform.profiling.flops import flops_per_token

_PASS_TOKENS = 4096  # padding included
_MAX_PADDING = 0.2

Inputs = Mapping[str, list[int]]


class ClassifierScorer(ModelScorer):
    """A scorer that reads the whole text on every call, in padded batches. It has no KV cache."""

    def __init__(self, checkpoint: Checkpoint, spec: RewardModelSpec, plan: ModelPlan) -> None:
        tokenizer = checkpoint.hf_tokenizer  # its length limit excludes positions that the model reserves
        super().__init__(checkpoint.name, spec, min(checkpoint.max_model_len, tokenizer.model_max_length))
        dtype = prepare_torch(plan, weight_format(checkpoint, plan))
        self._module = load_module(AutoModelForSequenceClassification, checkpoint, dtype).to(plan.device)
        self._device, self._flops = plan.device, flops_per_token(checkpoint, head=False)
        self._pad_id = getattr(checkpoint.config.get_text_config(), "pad_token_id", None)
        self.description = describe_torch_backend("transformers", plan.device, dtype)
        self.weight_bytes = sum(weight.nbytes for weight in self._module.parameters())

    def _run(self, batch: list[EncodedInput]) -> list[ScorerOutput]:
        inputs, scores, head = [each for each, _ in batch], {}, self._spec.head
        for group in self._groups([len(each["input_ids"]) for each in inputs]):
            with torch.inference_mode():
                logits = self._module(**self._padded([inputs[index] for index in group])).logits
            width = len(inputs[group[0]]["input_ids"])
            for index, row in zip(group, logits[:, head.outputs].float().numpy(force=True), strict=True):
                scores[index] = ScorerOutput([head.reward(row)], len(inputs[index]["input_ids"]), width * self._flops)
        return [scores[index] for index in range(len(batch))]

    def _groups(self, lengths: list[int]) -> Iterator[list[int]]:
        """Groups the indices of inputs of similar length, longest first. Without a pad token, each input is alone."""
        group: list[int] = []
        for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            if group:
                width = lengths[group[0]]
                full = self._pad_id is None or (len(group) + 1) * width > _PASS_TOKENS
                if full or lengths[index] < (1 - _MAX_PADDING) * width:
                    yield group
                    group = []
            group.append(index)
        if group:
            yield group

    def _padded(self, inputs: list[Inputs]) -> dict[str, torch.Tensor]:
        """Pads on the right, so that every token keeps its position."""
        width = len(inputs[0]["input_ids"])
        rows = [{"attention_mask": [1] * len(each["input_ids"]), **each} for each in inputs]
        fillers = dict.fromkeys(rows[0], 0) | {"input_ids": self._pad_id or 0}
        return {
            name: torch.tensor([row[name] + [filler] * (width - len(row[name])) for row in rows], device=self._device)
            for name, filler in fillers.items()
        }
