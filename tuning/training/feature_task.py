"""A kind's one declaration: its options, the features that it needs, and the module that learns from them.

One training run, as plain data that any worker can act on.
"""

import hashlib
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from outrider.platform.backends.loader import resolve_device
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.identity import model_identity
from outrider.platform.config import DecoderConfig
from outrider.platform.settings.schema import Checked, build, option
from outrider.tuning.training.data import TrainingExample, TrainingText
from outrider.tuning.training.experiment import recorded_name
from outrider.tuning.training.features import FeatureDataset, FeatureExtractor, FeatureStore
from outrider.tuning.training.storage import MetricsLog


@dataclass(frozen=True)
class TrainingOptions(Checked):
    """What every kind takes. A kind's own options extend these, and may change their defaults."""

    epochs: int = option(3, "Passes over the text", low=1)
    batch: int = option(8, "Texts in a step, over all the workers", low=1)
    learning_rate: float = option(3e-3, "At its peak, from which it falls in a line to zero", low=0, high=10)
    warmup: int = option(20, "Steps to that peak", low=0)
    weight_decay: float = option(0.0, "Of matrices, as in AdamW", low=0, high=10)
    held_out: int = option(32, "Texts that are scored and not trained on; at most a fifth of them all", low=1)


class WeightedMean(NamedTuple):
    """A ratio kept in two parts, so that texts and workers add up."""

    total: float
    weight: float


class TrainModule(nn.Module, ABC):
    """It may draw from torch's global generator, which is seeded for each text so that a resumed run repeats."""

    @abstractmethod
    def loss(self, example: TrainingExample) -> tuple[Tensor, int]:
        """Summed over the rows that count, and how many those are."""

    @abstractmethod
    def evaluate(self, example: TrainingExample) -> dict[str, WeightedMean]:
        """The metrics of one held-out text."""

    @abstractmethod
    def export(self, out: Path) -> dict[str, Any]:
        """Writes the trained files with `save_atomically`, and returns the decoder settings that use them."""


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    name: str
    summary: str
    aliases: tuple[str, ...] = ()
    options: type[TrainingOptions] = TrainingOptions
    needs_draft: bool = False
    aux_hidden_layers: Callable[
        [Any, Checkpoint], tuple[int, ...]
    ]  # is given the options, and refuses those unfit for the target
    build_module: Callable[
        [Any, DecoderConfig, FeatureDataset], TrainModule
    ]  # is given the options, and the texts to train on

    def configure(self, values: Mapping[str, Any]) -> TrainingOptions:
        return build(self.options, values, f"{self.name} training option")


@dataclass(frozen=True)
class FeatureTask:
    spec: TaskSpec
    options: TrainingOptions
    decoder: DecoderConfig
    aux_hidden_layers: tuple[int, ...]
    texts: list[TrainingText]  # in order of key, which is as good as shuffled
    seed: int
    out: Path

    @cached_property
    def folder(self) -> Path:
        """Named for all that decides the weights, so that other options neither resume this run nor replace it."""
        draft = self.decoder.draft and recorded_name(self.out, model_identity(self.decoder.draft_source))
        recipe = (asdict(self.options), draft, self.seed, [text.key for text in self.texts])
        code = b"".join(plugin.source for plugin in self.decoder.plugins)
        return self.out / "runs" / hashlib.sha256(repr(recipe).encode() + code).hexdigest()[:12]

    @property
    def held_out(self) -> list[TrainingText]:
        return self.texts[: max(1, min(self.options.held_out, len(self.texts) // 5))]

    @property
    def training_texts(self) -> list[TrainingText]:
        return self.texts[len(self.held_out) :]

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.training_texts) / self.options.batch)

    @property
    def num_steps(self) -> int:
        return self.options.epochs * self.steps_per_epoch

    def batch(self, step: int) -> list[TrainingText]:
        """Steps count from 0."""
        epoch, index = divmod(step, self.steps_per_epoch)
        random.Random(f"{self.seed} {epoch}").shuffle(texts := self.training_texts)
        return texts[index :: self.steps_per_epoch]

    def learning_rate(self, step: int) -> float:
        warmup = min(self.options.warmup, self.num_steps // 4)
        return self.options.learning_rate * min(
            (step + 1) / (warmup + 1), (self.num_steps - step) / (self.num_steps - warmup)
        )

    def dataset(self) -> FeatureDataset:
        store, teacher = (
            FeatureStore(self.out / "features", self.aux_hidden_layers),
            FeatureExtractor(self.decoder, self.aux_hidden_layers),
        )
        return FeatureDataset(self.training_texts, store, teacher, resolve_device(self.decoder))

    def journal(self) -> MetricsLog:
        return MetricsLog(self.folder / "metrics.jsonl")
