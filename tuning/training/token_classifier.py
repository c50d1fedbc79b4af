"""A model that reads a training text, and then other tokens in place of some of the reply's.

Fits a token critic to labelled states. The kinds that use it differ in whose states those are, and in the labels.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.files import write_atomically
from outrider.platform.core.model import Model
from outrider.platform.core.segments import OutputSpec, Readout, SamplingMetadata, Segment
from outrider.platform.models.predictors.token_critic import FILE_NAME, CriticNetwork, critic_bytes
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingExample, TrainingText
from outrider.tuning.training.feature_task import TrainingOptions, TrainModule, WeightedMean


class Substitution(NamedTuple):
    place: int  # in the reply, of the first token that it replaces
    tokens: Sequence[int]
    want: OutputSpec


class TeacherForcedModel:
    def __init__(self, config: DecoderConfig, role: Literal["target", "draft"]) -> None:
        self._config, self._role = config, role
        self.checkpoint = Checkpoint(config.model_source if role == "target" else config.draft_source)

    @cached_property
    def _model(self) -> Model:
        """Held as it will be when it decodes, since quantisation changes its states and its guesses."""
        return load_model(self.checkpoint, plan_model(self.checkpoint, self._config, self._role))

    def read(
        self, text: TrainingText, draws: Sequence[SamplingMetadata], vocabulary: int | None = None
    ) -> list[tuple[int, float]]:
        """The draw in place of each token of the reply, and its log-probability, as far as the model can read."""
        chunk, drawn = self._config.prefill_chunk, list[tuple[int, float]]()
        slots = np.arange(
            min(len(text.tokens), self._model.max_model_len, self._model.num_kv_slots // 2) - 1, dtype=np.int32
        )
        for start in range(0, len(slots), chunk):
            stop = min(start + chunk, len(slots))
            rows = range(max(0, text.prompt_length - 1 - start), stop - start)
            want = OutputSpec(rows, draws[len(drawn) : len(drawn) + len(rows)], num_logprobs=1, vocab_size=vocabulary)
            tokens = self._known(text.tokens[start:stop])
            [readout] = self._model.run([Segment(tokens, range(start, stop), slots[start:stop], slots[:start], want)])
            drawn += zip((token for (token,) in readout.tokens), readout.logprobs, strict=True)
        return drawn

    def substitute(self, text: TrainingText, branches: Sequence[Substitution]) -> list[Readout]:
        """Of the text that was read last. They are written to the upper half of the cache, which that left free."""
        half, readouts = self._model.num_kv_slots // 2, list[Readout]()
        width = max((len(branch.tokens) for branch in branches), default=1)
        together = max(1, min(self._config.prefill_chunk, half) // width)
        for first in range(0, len(branches), together):
            segments = []
            for index, (place, tokens, want) in enumerate(branches[first : first + together]):
                at, slots = text.prompt_length + place, half + index * width + np.arange(len(tokens), dtype=np.int32)
                positions = range(at, at + len(tokens))
                segments.append(Segment(self._known(tokens), positions, slots, np.arange(at, dtype=np.int32), want))
            readouts += self._model.run(segments)
        return readouts

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [token if token < self._model.vocab_size else 0 for token in tokens]


@dataclass(frozen=True)
class ClassifierOptions(TrainingOptions):
    epochs: int = option(10, "Passes over the text", low=1)
    caution: float = option(1.0, "What a bad token weighs in the loss, against a good one's 1", low=0.01, high=100)


class ClassifierModule(TrainModule):
    def __init__(
        self, method: str, options: ClassifierOptions, config: DecoderConfig, reads: Checkpoint, blocks: int
    ) -> None:
        super().__init__()
        self._method, self._caution = method, options.caution
        self._target, self._reads = Checkpoint(config.model_source), reads
        self._width = reads.config.get_text_config().hidden_size
        self._lessons: dict[str, tuple[Tensor, Tensor]] = {}  # by text, in bfloat16
        self.network = CriticNetwork(self._width, blocks)

    @abstractmethod
    def label(self, text: TrainingText) -> list[tuple[Tensor, bool]]:
        """The state at each drafted token that the text teaches about, and whether that token is good."""

    def loss(self, example: TrainingExample) -> tuple[Tensor, int]:
        logits, good = self._classify(example.text)
        weights = torch.where(good, 1.0, self._caution)
        return binary_cross_entropy_with_logits(logits, good.float(), weights, reduction="sum"), len(good)

    def evaluate(self, example: TrainingExample) -> dict[str, WeightedMean]:
        """A useful critic's `precision` is well above `good_share`, which approving of everything would reach."""
        logits, good = self._classify(example.text)
        approved = logits > 0
        hits = int((approved & good).sum())
        return {
            "accuracy": WeightedMean(int((approved == good).sum()), len(good)),
            "good_share": WeightedMean(int(good.sum()), len(good)),
            "precision": WeightedMean(hits, int(approved.sum())),
            "recall": WeightedMean(hits, int(good.sum())),
        }

    def export(self, out: Path) -> dict[str, Any]:
        write_atomically(out / FILE_NAME, critic_bytes(self.network, self._method, self._target, self._reads))
        return {"method": self._method, "options": {"predictor": str(out)}}

    def _classify(self, text: TrainingText) -> tuple[Tensor, Tensor]:
        if text.key not in self._lessons:
            lessons = self.label(text)
            states = torch.stack([state for state, _ in lessons]) if lessons else torch.empty(0, self._width)
            good = torch.tensor([good for _, good in lessons], dtype=torch.bool)
            self._lessons[text.key] = states.to("cpu", torch.bfloat16), good
        (states, good), device = self._lessons[text.key], self.network.out.weight.device
        return self.network(states.to(device).float()), good.to(device)
