"""What the training loop needs to know of a way to make a denoiser."""

import random
from abc import ABC, abstractmethod
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel

from outrider.tuning.training.tasks.denoiser.packing import NoisedText

_ALL_MASKED = 0.35


class DenoiserTask(ABC):
    network: PreTrainedModel

    @abstractmethod
    def sample_example(self, rng: random.Random) -> tuple[NoisedText, Tensor]:
        """A noised text, and for each wanted row a token or a distribution."""

    @abstractmethod
    def score(self) -> dict[str, float]:
        """On held-out texts."""

    @abstractmethod
    def export(self, out: Path) -> None:
        """Writes the checkpoint."""


def noise_level(rng: random.Random) -> float:
    """The chance that a token is masked. It is often 1, since a fast decoder commits most tokens from that state."""
    return 1.0 if rng.random() < _ALL_MASKED else rng.random()
