"""SpecBranch's fork predictor, fitted to how far a draft model agrees with the target's own text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.model import Model
from outrider.platform.core.segments import OutputSpec, SamplingMetadata, Segment
from outrider.platform.models.predictors.fork_predictor import (
    ACCEPTANCE_CLASSES,
    FILE_NAME,
    ForkFeatures,
    ForkNetwork,
    predictor_bytes,
    predictor_layers,
)
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingExample, TrainingText
from outrider.tuning.training.feature_task import TaskSpec, TrainingOptions, TrainModule, WeightedMean
from outrider.tuning.training.features import FeatureDataset
from outrider.tuning.training.registry import register_task

_NONE, _SOME, _ALL = range(len(ACCEPTANCE_CLASSES))


@dataclass(frozen=True)
class Options(TrainingOptions):
    draft_length: int = option(4, "How many accepted tokens count as all of a draft", low=1)
    learning_rate: float = option(1e-3, "At its peak, from which it falls in a line to zero", low=0, high=10)


def acceptance_labels(matches: Sequence[bool], draft_length: int) -> list[int]:
    """For each token of a reply, the class of the draft after it. The last few have none if the reply ends too soon."""
    labels = []
    for start in range(1, len(matches)):
        draft = matches[start : start + draft_length]
        if all(draft) and len(draft) < draft_length:
            break
        labels.append(_ALL if all(draft) else _SOME if draft[0] else _NONE)
    return labels


class ForkLabeller:
    """While a draft is right it reads the target's own tokens, so one teacher-forced pass judges every draft."""

    def __init__(self, config: DecoderConfig, vocabulary: int, draft_length: int) -> None:
        self._config, self._vocabulary, self._draft_length = config, vocabulary, draft_length
        self._labels: dict[str, list[int]] = {}

    def __call__(self, text: TrainingText) -> list[int]:
        if text.key not in self._labels:
            self._labels[text.key] = acceptance_labels(self._matches(text), self._draft_length)
        return self._labels[text.key]

    @cached_property
    def _model(self) -> Model:
        """Held as it will be when it drafts, since quantisation changes which of its guesses are right."""
        assert self._config.draft
        checkpoint = Checkpoint(self._config.draft_source)
        return load_model(checkpoint, plan_model(checkpoint, self._config, "draft"))

    def _matches(self, text: TrainingText) -> list[bool]:
        """Whether each token of the reply is the draft model's likeliest, as far as that model can read.

        On sampled text this is a cautious label, since a real draft shares the target's noise.
        """
        model, chunk = self._model, self._config.prefill_chunk
        tokens = [token if token < model.vocab_size else 0 for token in text.tokens[:-1]]
        slots = np.arange(min(len(tokens), model.max_model_len, model.num_kv_slots), dtype=np.int32)
        guesses: list[list[int]] = []
        for start in range(0, len(slots), chunk):
            stop = min(start + chunk, len(slots))
            rows = range(max(0, text.prompt_length - 1 - start), stop - start)
            want = OutputSpec(rows, [SamplingMetadata()] * len(rows), vocab_size=self._vocabulary)
            segment = Segment(tokens[start:stop], range(start, stop), slots[start:stop], slots[:start], want)
            guesses += model.run([segment])[0].tokens
        return [guess == token for (guess,), token in zip(guesses, text.reply, strict=False)]


class ForkPredictorModule(TrainModule):
    def __init__(self, options: Options, config: DecoderConfig, corpus: FeatureDataset) -> None:
        super().__init__()
        self._target, self._draft_length, self._corpus = Checkpoint(config.model_source), options.draft_length, corpus
        self._features = ForkFeatures(self._target)
        self._label = ForkLabeller(config, self._target.vocab_size, options.draft_length)
        self.network = ForkNetwork(self._features.width)

    def loss(self, example: TrainingExample) -> tuple[Tensor, int]:
        logits, labels = self._classify(example)
        return cross_entropy(logits, labels, reduction="sum"), len(labels)

    def evaluate(self, example: TrainingExample) -> dict[str, WeightedMean]:
        logits, labels = self._classify(example)
        right = {"accuracy": labels == logits.argmax(1), "majority_share": labels == self._majority}
        return {name: WeightedMean(int(rows.sum()), len(labels)) for name, rows in right.items()}

    def export(self, out: Path) -> dict[str, Any]:
        (out / FILE_NAME).write_bytes(predictor_bytes(self.network.state_dict(), self._target, self._draft_length))
        return {"method": "specbranch", "options": {"predictor": str(out)}}

    @cached_property
    def _majority(self) -> int:
        """The commonest class in training. Always answering it is the accuracy to beat."""
        labels = [label for text in self._corpus.texts for label in self._label(text)]
        return max(range(len(ACCEPTANCE_CLASSES)), key=labels.count)

    def _classify(self, example: TrainingExample) -> tuple[Tensor, Tensor]:
        text, device = example.text, self._corpus.device
        labels, first = self._label(text), text.prompt_length - 1  # the row that drew the reply's first token
        states = [
            example.features.aux_hidden_states[tap][first : first + len(labels)] for tap in self._features.aux_layers
        ]
        inputs = self._features([rows.numpy(force=True) for rows in states], text.reply[: len(labels)])
        return self.network(torch.from_numpy(inputs).to(device)), torch.tensor(labels, dtype=torch.long, device=device)


register_task(
    TaskSpec(
        name="specbranch",
        summary="The predictor that places SpecBranch's forks, for one target and draft model",
        options=Options,
        needs_draft=True,
        aux_hidden_layers=lambda _, target: tuple(predictor_layers(target)),
        build_module=ForkPredictorModule,
    )
)
