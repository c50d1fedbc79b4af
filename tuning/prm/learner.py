"""Some of the backbone's layers and a linear head, trained on the cached states that enter those layers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import AutoModelForCausalLM

from outrider.platform.backends.adapter_network import load_module
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.rewards.own_format import save_process_model
from outrider.platform.segments import tree_mask
from outrider.tuning.prm.head import Head
from outrider.tuning.prm.lessons import Lesson
from outrider.tuning.training.example import Example
from outrider.tuning.training.kind import Learner, Mean


class RewardLearner(Learner):
    def __init__(self, backbone: Checkpoint, layers: range, separator: str, sample: Iterable[Example]) -> None:
        """Those before `layers` are frozen, and those after are dropped. The head starts from the `sample`."""
        super().__init__()
        self._backbone, self._layers, self._separator = backbone, layers, separator
        self.top = self._shortened().base_model
        self.top.layers, self.top.embed_tokens = self.top.layers[layers.start :], None
        self.top.float()
        with torch.no_grad():
            pairs = [(self._states(each), torch.tensor(_lesson(each).labels)) for each in sample]
        self.head = Head(*map(torch.cat, zip(*pairs, strict=True)))

    def forward(self, example: Example) -> Tensor:
        """The logit of each labelled step."""
        return self.head(self._states(example))

    def loss(self, example: Example) -> tuple[Tensor, int]:
        logits = self(example)
        labels = logits.new_tensor(_lesson(example).labels)
        return binary_cross_entropy_with_logits(logits, labels, reduction="sum"), len(labels)

    def score(self, example: Example) -> dict[str, Mean]:
        """Nothing beyond the loss: an AUC does not add up over texts."""
        return {}

    def export(self, out: Path) -> dict[str, Any]:
        model = self._shortened()
        model.base_model.layers[self._layers.start :].load_state_dict(self.top.layers.state_dict())
        model.base_model.norm.load_state_dict(self.top.norm.state_dict())
        save_process_model(out, model, self.head.folded(), self._backbone.stock_tokenizer, self._separator)
        return {"method": "best-of-n", "reward": str(out), "options": {"separator": self._separator}}

    def _states(self, example: Example) -> Tensor:
        lesson, device = _lesson(example), self.top.norm.weight.device
        output = self.top(
            inputs_embeds=example.features.taps[self._layers.start].to(device)[None],
            attention_mask=torch.where(torch.tensor(tree_mask(lesson.parents), device=device), 0.0, -torch.inf)[
                None, None
            ],
            position_ids=torch.tensor([lesson.positions], device=device),
            use_cache=False,
        )
        return output.last_hidden_state[0, lesson.reads]

    def _shortened(self) -> Any:
        backbone, depth = self._backbone, self._layers.stop
        model = load_module(AutoModelForCausalLM, backbone, backbone.dtype)
        model.base_model.layers, model.config.num_hidden_layers = model.base_model.layers[:depth], depth
        if kinds := getattr(model.config, "layer_types", None):
            model.config.layer_types = kinds[:depth]
        return model


def auc(logits: Tensor, labels: Tensor) -> float | None:
    """How often a step with a label above 0 outranks one without; a tie is half. None unless there are both."""
    good, bad = logits[labels > 0], logits[labels == 0].sort().values
    below = torch.searchsorted(bad, good) + torch.searchsorted(bad, good, right=True)
    return int(below.sum()) / (2 * len(good) * len(bad)) if len(good) and len(bad) else None


def _lesson(example: Example) -> Lesson:
    assert isinstance(example.text, Lesson)
    return example.text
