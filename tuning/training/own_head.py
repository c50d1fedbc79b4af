"""The head of a plug-in as a kind to train, made of its module and that module's loss."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outrider.pipelines.heads.own import OwnHead
from outrider.pipelines.method import all_methods, resolve
from outrider.platform.config import DecoderConfig
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.frozen import Frozen, native
from outrider.tuning.training.corpus import Corpus
from outrider.tuning.training.example import Example
from outrider.tuning.training.kind import Kind, Learner, Mean, TrainingOptions


class OwnLearner(Learner):
    def __init__(self, name: str, options: TrainingOptions, config: DecoderConfig, corpus: Corpus) -> None:
        """It finds the head by name, since a worker has only the plug-in's source."""
        super().__init__()
        head = resolve(replace(config, method=name, options={}))[0].head_type
        assert head and issubclass(head, OwnHead)
        self._head, self._plugins, self._target = head, config.plugins, Checkpoint(config.model_source)
        self.network: Any = head.network(Frozen(self._target, corpus.device))

    def loss(self, example: Example) -> tuple[Tensor, int]:
        states, tokens = _reply(example)
        rows = len(tokens) - 1
        return self.network.loss(states, tokens) * rows if rows else states.new_zeros(()), rows

    def score(self, example: Example) -> dict[str, Mean]:
        states, tokens = _reply(example)
        if len(tokens) < 2:
            return {}
        _, logits = self.network(states[:-1], tokens[:-1])
        return {"accuracy": Mean(int((logits.argmax(1) == tokens[1:]).sum()), len(logits))}

    def export(self, out: Path) -> dict[str, Any]:
        self._head.write(self.network, self._target, out / "head")
        return {"method": self._head.method, "draft": str(out / "head"), "plugins": self._plugins}


def own_kinds() -> dict[str, Kind]:
    return {
        method.name: Kind(
            name=method.name, summary=method.summary, taps=_taps, learner=partial(OwnLearner, method.name)
        )
        for method in all_methods()
        if isinstance(method.head, type) and issubclass(method.head, OwnHead)
    }


def _taps(options: TrainingOptions, target: Checkpoint) -> tuple[int, ...]:
    """The final states come with every text."""
    native(target)
    return ()


def _reply(example: Example) -> tuple[Tensor, Tensor]:
    states = example.features.hidden
    return states, torch.tensor(example.text.reply, device=states.device)
