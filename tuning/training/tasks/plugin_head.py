"""A training task for each plug-in's head, made from the plug-in's torch module and that module's loss."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outrider.pipelines.registry.method import all_methods, resolve_method
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.models.draft.plugin import PluginHead, TargetView, require_native
from outrider.tuning.training.data import TrainingExample
from outrider.tuning.training.feature_task import TaskSpec, TrainingOptions, TrainModule, WeightedMean
from outrider.tuning.training.features import FeatureDataset


class Options(TrainingOptions):
    """A plug-in's head has only the options of every feature task."""

    def aux_hidden_layers(self, target: Checkpoint) -> tuple[int, ...]:
        require_native(target)
        return ()


class PluginHeadModule(TrainModule):
    """Trains a plug-in's network on the target's final hidden states and the reply's tokens."""

    def __init__(self, name: str, options: TrainingOptions, config: DecoderConfig, dataset: FeatureDataset) -> None:
        """The head is found by its method's name, since a worker has only the plug-in's source."""
        super().__init__(config)
        head = resolve_method(replace(config, method=name, options={}))[0].head_type
        assert head and issubclass(head, PluginHead)
        self._head, self._plugins = head, config.plugins
        self.network: Any = head.network(TargetView(self.target, dataset.device))

    def loss(self, example: TrainingExample) -> tuple[Tensor, int]:
        states, tokens = _reply(example)
        rows = len(tokens) - 1
        return self.network.loss(states, tokens) * rows if rows else states.new_zeros(()), rows

    def evaluate(self, example: TrainingExample) -> dict[str, WeightedMean]:
        states, tokens = _reply(example)
        if len(tokens) < 2:
            return {}
        _, logits = self.network(states[:-1], tokens[:-1])
        return {"accuracy": WeightedMean.share_true(logits.argmax(1) == tokens[1:])}

    def export(self, out: Path) -> dict[str, Any]:
        self._head.write(self.network, self.target, out / "head")
        return {"method": self._head.method, "draft": str(out / "head"), "plugins": self._plugins}


def plugin_tasks() -> dict[str, TaskSpec]:
    return {
        method.name: TaskSpec(method.name, Options, partial(PluginHeadModule, method.name))
        for method in all_methods()
        if method.head_type and issubclass(method.head_type, PluginHead)
    }


def _reply(example: TrainingExample) -> tuple[Tensor, Tensor]:
    states = example.features.final_hidden_states
    return states, torch.tensor(example.text.reply, device=states.device)
