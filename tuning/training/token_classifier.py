"""The base of the tasks that fit a token classifier to labelled hidden states: judge decoding and SpecDec++."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.files import write_atomically
from outrider.platform.models.predictors.token_critic import FILE_NAME, CriticNetwork, critic_bytes
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingExample, TrainingText
from outrider.tuning.training.feature_task import TrainingOptions, TrainModule, WeightedMean


@dataclass(frozen=True)
class ClassifierOptions(TrainingOptions):
    """The options of a token classifier."""

    epochs: int = option(10, "Passes over the training texts", low=1)
    caution: float = option(1.0, "A bad token's weight in the loss, where a good token's is 1", low=0.01, high=100)


class ClassifierModule(TrainModule):
    """A classifier of drafted tokens as good or bad, from a hidden state of the model `source`."""

    def __init__(
        self, method: str, options: ClassifierOptions, config: DecoderConfig, source: Checkpoint, blocks: int
    ) -> None:
        super().__init__()
        self._method, self._caution = method, options.caution
        self._target, self._source = Checkpoint(config.model_source), source
        self._width = source.config.get_text_config().hidden_size
        self._labelled: dict[str, tuple[Tensor, Tensor]] = {}  # states in bfloat16 and labels, by the text's key
        self.network = CriticNetwork(self._width, blocks)

    @abstractmethod
    def label(self, text: TrainingText) -> list[tuple[Tensor, bool]]:
        """Returns the hidden state at each labelled draft token of the text, and whether that token is good."""

    def loss(self, example: TrainingExample) -> tuple[Tensor, int]:
        logits, good = self._classify(example.text)
        weights = torch.where(good, 1.0, self._caution)
        return binary_cross_entropy_with_logits(logits, good.float(), weights, reduction="sum"), len(good)

    def evaluate(self, example: TrainingExample) -> dict[str, WeightedMean]:
        """A useful classifier's `precision` is well above `good_share`, which approving of everything would reach."""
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
        write_atomically(out / FILE_NAME, critic_bytes(self.network, self._method, self._target, self._source))
        return {"method": self._method, "options": {"predictor": str(out)}}

    def _classify(self, text: TrainingText) -> tuple[Tensor, Tensor]:
        if text.key not in self._labelled:
            labelled = self.label(text)
            states = torch.stack([state for state, _ in labelled]) if labelled else torch.empty(0, self._width)
            good = torch.tensor([good for _, good in labelled], dtype=torch.bool)
            self._labelled[text.key] = states.to("cpu", torch.bfloat16), good
        (states, good), device = self._labelled[text.key], self.network.out.weight.device
        return self.network(states.to(device).float()), good.to(device)
