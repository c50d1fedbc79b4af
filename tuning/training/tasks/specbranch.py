"""SpecBranch's fork predictor, fitted to how far a draft model agrees with the target's own text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.models.predictors import fork_predictor
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingExample, TrainingText
from outrider.tuning.training.feature_task import TaskSpec, TrainingOptions, TrainModule, WeightedMean
from outrider.tuning.training.features import FeatureDataset
from outrider.tuning.training.registry import register_task
from outrider.tuning.training.teacher_forcing import TeacherForcedModel

_NONE, _SOME, _ALL = range(len(fork_predictor.ACCEPTANCE_CLASSES))


@dataclass(frozen=True)
class Options(TrainingOptions):
    """The options of `outrider train specbranch`."""

    draft_length: int = option(4, "How many accepted tokens count as all of a draft", low=1)
    learning_rate: float = option(1e-3, "The peak learning rate, which decays linearly to zero", low=0, high=10)

    def aux_hidden_layers(self, target: Checkpoint) -> tuple[int, ...]:
        return tuple(fork_predictor.predictor_layers(target))


def acceptance_labels(matches: Sequence[bool], draft_length: int) -> list[int]:
    """For each token of a reply, the class of the draft after it. The last few may have none, if the reply ends."""
    labels = []
    for start in range(1, len(matches)):
        draft = matches[start : start + draft_length]
        if all(draft) and len(draft) < draft_length:
            break
        labels.append(_ALL if all(draft) else _SOME if draft[0] else _NONE)
    return labels


class ForkLabeller:
    """Labels a text by one teacher-forced pass, since a draft reads the target's own tokens as long as it is right.

    It compares the draft model's likeliest tokens. On sampled text that is cautious, since a real draft shares the
    target's noise.
    """

    def __init__(self, config: DecoderConfig, vocab_size: int, draft_length: int) -> None:
        self._draft_model = TeacherForcedModel(config, "draft")
        self._vocab_size, self._draft_length = vocab_size, draft_length
        self._labels: dict[str, list[int]] = {}

    def __call__(self, text: TrainingText) -> list[int]:
        if text.key not in self._labels:
            matches = self._draft_model.greedy_matches(text, self._vocab_size)
            self._labels[text.key] = acceptance_labels(matches, self._draft_length)
        return self._labels[text.key]


class ForkPredictorModule(TrainModule):
    """Predicts from the target's hidden states whether none, some or all of the next draft is accepted."""

    def __init__(self, options: Options, config: DecoderConfig, dataset: FeatureDataset) -> None:
        super().__init__(config)
        self._draft_length, self._dataset = options.draft_length, dataset
        self._features = fork_predictor.ForkFeatures(self.target)
        self._label = ForkLabeller(config, self.target.vocab_size, options.draft_length)
        self.network = fork_predictor.ForkNetwork(self._features.width)

    def loss(self, example: TrainingExample) -> tuple[Tensor, int]:
        logits, labels = self._classify(example)
        return cross_entropy(logits, labels, reduction="sum"), len(labels)

    def evaluate(self, example: TrainingExample) -> dict[str, WeightedMean]:
        logits, labels = self._classify(example)
        right = {"accuracy": labels == logits.argmax(1), "majority_share": labels == self._majority}
        return {name: WeightedMean.share_true(rows) for name, rows in right.items()}

    def export(self, out: Path) -> dict[str, Any]:
        data = fork_predictor.predictor_bytes(self.network.state_dict(), self.target, self._draft_length)
        (out / fork_predictor.FILE_NAME).write_bytes(data)
        return {"method": "specbranch", "options": {"predictor": str(out)}}

    @cached_property
    def _majority(self) -> int:
        """The commonest class in training. Always answering it is the accuracy to beat."""
        labels = [label for text in self._dataset.texts for label in self._label(text)]
        return max((_NONE, _SOME, _ALL), key=labels.count)

    def _classify(self, example: TrainingExample) -> tuple[Tensor, Tensor]:
        text, aux, device = example.text, example.features.aux_hidden_states, self._dataset.device
        labels, first = self._label(text), text.prompt_length - 1  # the row that sampled the reply's first token
        states = [aux[layer][first : first + len(labels)] for layer in self._features.aux_layers]
        inputs = self._features([rows.numpy(force=True) for rows in states], text.reply[: len(labels)])
        return self.network(torch.from_numpy(inputs).to(device)), torch.tensor(labels, dtype=torch.long, device=device)


register_task(TaskSpec("specbranch", Options, ForkPredictorModule, needs_draft=True))
