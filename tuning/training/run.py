"""One training run, as plain data that any worker can act on."""

import hashlib
import math
import random
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from outrider.platform.config import DecoderConfig
from outrider.platform.loading import chosen_device
from outrider.platform.models.identity import model_identity
from outrider.tuning.training.corpus import Corpus
from outrider.tuning.training.example import Text
from outrider.tuning.training.experiment import recorded_name
from outrider.tuning.training.journal import Journal
from outrider.tuning.training.kind import Kind, TrainingOptions
from outrider.tuning.training.store import FeatureStore
from outrider.tuning.training.teacher import Teacher


@dataclass(frozen=True)
class Run:
    kind: Kind
    options: TrainingOptions
    decoder: DecoderConfig
    taps: tuple[int, ...]
    texts: list[Text]  # in order of key, which is as good as shuffled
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
    def held_out(self) -> list[Text]:
        return self.texts[: max(1, min(self.options.held_out, len(self.texts) // 5))]

    @property
    def training(self) -> list[Text]:
        return self.texts[len(self.held_out) :]

    @property
    def epoch_steps(self) -> int:
        return math.ceil(len(self.training) / self.options.batch)

    @property
    def steps(self) -> int:
        return self.options.epochs * self.epoch_steps

    def batch(self, step: int) -> list[Text]:
        """Steps count from 0."""
        epoch, index = divmod(step, self.epoch_steps)
        random.Random(f"{self.seed} {epoch}").shuffle(texts := self.training)
        return texts[index :: self.epoch_steps]

    def rate(self, step: int) -> float:
        warmup = min(self.options.warmup, self.steps // 4)
        return self.options.learning_rate * min((step + 1) / (warmup + 1), (self.steps - step) / (self.steps - warmup))

    def corpus(self) -> Corpus:
        store, teacher = FeatureStore(self.out / "features", self.taps), Teacher(self.decoder, self.taps)
        return Corpus(self.training, store, teacher, chosen_device(self.decoder))

    def journal(self) -> Journal:
        return Journal(self.folder / "metrics.jsonl")
