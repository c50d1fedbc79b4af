"""The reward model in training: the backbone's last layers and a linear head, on cached hidden states."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import AutoModelForCausalLM

from outrider.platform.backends.hf.hooked_module import load_module
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.segments import tree_mask
from outrider.platform.models.reward.formats import save_process_model
from outrider.tuning.training.data import TrainingExample
from outrider.tuning.training.feature_task import TrainModule, WeightedMean
from outrider.tuning.training.tasks.prm.step_trees import StepTree

_PENALTY = 20.0  # on the squared weights, beside the summed loss, so that it counts for less as the steps grow many
_ITERATIONS = 200


class StandardizedHead(nn.Module):
    """A linear head that starts as a logistic regression, which a short run of AdamW from zero would not reach.

    It standardises its input, since the hidden states at separators are nearly alike.
    """

    mean: Tensor
    spread: Tensor

    def __init__(self, states: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", states.mean(0))
        self.register_buffer("spread", states.std(0, correction=0) + 1e-3)
        self.weight = nn.Parameter(torch.zeros_like(self.mean))
        self.bias = nn.Parameter(labels.mean().logit(1e-3))
        solver = torch.optim.LBFGS(self.parameters(), max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            solver.zero_grad()
            penalty = _PENALTY * self.weight.square().sum() / len(labels)
            (total := binary_cross_entropy_with_logits(self(states), labels) + penalty).backward()
            return total

        solver.step(loss)

    def forward(self, states: Tensor) -> Tensor:
        return (states - self.mean) / self.spread @ self.weight + self.bias

    @torch.no_grad()
    def folded(self) -> nn.Linear:
        """The same function as one linear layer, with the standardisation folded in."""
        linear = nn.Linear(len(self.weight), 1)
        linear.weight.copy_(self.weight / self.spread)
        linear.bias.copy_(self(torch.zeros_like(self.mean)))
        return linear


class PrmModule(TrainModule):
    """The backbone's `layers` with a linear head. Earlier layers are frozen, and later ones are dropped."""

    def __init__(self, backbone: Checkpoint, layers: range, separator: str, sample: Iterable[TrainingExample]) -> None:
        """The head is first fitted alone, to the `sample`."""
        super().__init__()
        self._backbone, self._layers, self._separator = backbone, layers, separator
        self.top = self._shortened().base_model
        self.top.layers, self.top.embed_tokens = self.top.layers[layers.start :], None
        self.top.float()
        with torch.no_grad():
            pairs = [(self._states(each), torch.tensor(_step_tree(each).labels)) for each in sample]
        self.head = StandardizedHead(*map(torch.cat, zip(*pairs, strict=True)))

    def forward(self, example: TrainingExample) -> Tensor:
        """The logit of each labelled step."""
        return self.head(self._states(example))

    def loss(self, example: TrainingExample) -> tuple[Tensor, int]:
        logits = self(example)
        labels = logits.new_tensor(_step_tree(example).labels)
        return binary_cross_entropy_with_logits(logits, labels, reduction="sum"), len(labels)

    def evaluate(self, example: TrainingExample) -> dict[str, WeightedMean]:
        """Adds no metric to the loss, since an AUC cannot be summed over texts."""
        return {}

    def export(self, out: Path) -> dict[str, Any]:
        model = self._shortened()
        model.base_model.layers[self._layers.start :].load_state_dict(self.top.layers.state_dict())
        model.base_model.norm.load_state_dict(self.top.norm.state_dict())
        save_process_model(out, model, self.head.folded(), self._backbone.hf_tokenizer, self._separator)
        return {"method": "best-of-n", "reward": str(out), "options": {"separator": self._separator}}

    def _states(self, example: TrainingExample) -> Tensor:
        tree, device = _step_tree(example), self.top.norm.weight.device
        visible = torch.tensor(tree_mask(tree.parents), device=device)
        output = self.top(
            inputs_embeds=example.features.aux_hidden_states[self._layers.start].to(device)[None],
            attention_mask=torch.where(visible, 0.0, -torch.inf)[None, None],
            position_ids=torch.tensor([tree.positions], device=device),
            use_cache=False,
        )
        return output.last_hidden_state[0, tree.step_ends]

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


def _step_tree(example: TrainingExample) -> StepTree:
    assert isinstance(example.text, StepTree)
    return example.text
