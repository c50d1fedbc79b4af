"""One update of the draft model: train its latest weights on recent requests, export them, and replay with them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from outrider.platform.config import DecoderConfig
from outrider.platform.core.files import sync_file
from outrider.platform.profiling.machine import default_threads
from outrider.tuning.training.data import TargetFeatures, TrainingExample, TrainingText
from outrider.tuning.training.feature_task import FeatureRun, FeatureTask, TaskSpec
from outrider.tuning.training.features import FeatureDataset
from outrider.tuning.training.online.buffer import ServedRequest
from outrider.tuning.training.online.replay import replay_passes
from outrider.tuning.training.tasks.draft_model import FastDraftModule, FastDraftOptions
from outrider.tuning.training.trainer import Trainer

_BATCH = 4


class UpdateResult(NamedTuple):
    """The target's passes for each held-out request, with each of three draft models."""

    original: list[int]
    served: list[int]
    candidate: list[int]


@dataclass(frozen=True)
class Update:
    """All that the training process needs for one update."""

    config: DecoderConfig  # its `draft` is the original draft model
    served: Path | None  # the served weights, unless they are the original's
    start: Path | None  # the weights to train further, unless they are the original's
    out: Path  # a new folder, for the candidate's weights
    training: list[ServedRequest]
    held_out: list[ServedRequest]
    learning_rate: float

    def __call__(self) -> UpdateResult:
        torch.set_num_threads(self.config.threads or default_threads())
        self._train()
        original = replay_passes(self.config, self.held_out)
        served = replay_passes(self._with_draft(self.served), self.held_out) if self.served else original
        return UpdateResult(original, served, replay_passes(self._with_draft(self.out), self.held_out))

    def _train(self) -> None:
        """One epoch of `outrider train draft`, on the replies' tokens, which needs no second copy of the target."""
        spec = TaskSpec("draft", FastDraftOptions, FastDraftModule)
        options = FastDraftOptions(loss="ce", epochs=1, batch=_BATCH, learning_rate=self.learning_rate)
        texts = [TrainingText(each.key, each.tokens, each.prompt_length) for each in self.training]
        task = FeatureTask(_TokensOnlyRun(spec, options, self._with_draft(self.start), (), texts, 0, self.out))
        Trainer(task).fit()
        task.optimizers.clear()  # which frees memory for the export's copy
        self.out.mkdir()
        task.export(self.out)
        for path in self.out.iterdir():
            path.chmod(0o600)
            sync_file(path)

    def _with_draft(self, weights: Path | None) -> DecoderConfig:
        return replace(self.config, draft=str(weights), draft_revision=None) if weights else self.config


class _TokensOnlyDataset(FeatureDataset):
    def example(self, text: TrainingText) -> TrainingExample:
        return TrainingExample(text, TargetFeatures({}, torch.empty(0)))


class _TokensOnlyRun(FeatureRun):
    """A run that trains on all its texts, and never runs the target."""

    @property
    def held_out(self) -> list[TrainingText]:
        return []

    def dataset(self) -> FeatureDataset:
        return _TokensOnlyDataset(**vars(super().dataset()))
