"""The training task that both ways of making a denoiser share: cross-entropy at the masks of noised texts."""

import random
from abc import abstractmethod
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from outrider.tuning.training.tasks.denoiser.muon import Muon
from outrider.tuning.training.tasks.denoiser.options import DenoiserTrainingOptions
from outrider.tuning.training.tasks.denoiser.packing import NoisedText, packed_logits
from outrider.tuning.training.trainer import TrainingTask

_ALL_MASKED = 0.35  # the share of blocks whose noise level is 1


class DenoiserTask(TrainingTask):
    """Trains every weight of a transformers model to fill masks. A subclass supplies the noised texts."""

    module: PreTrainedModel

    def __init__(self, module: PreTrainedModel, options: DenoiserTrainingOptions, seed: int, device: str) -> None:
        self.module, self.options, self.seed = module.to(torch.device(device)), options, seed
        self.num_steps, self.eval_interval = options.steps, options.score_every
        others = dict(module.named_parameters())
        matrices = [others.pop(name) for name in list(others) if ".layers." in name and others[name].ndim == 2]
        self.optimizers = [
            (Muon if options.optimizer == "muon" else _adamw)(matrices, options.learning_rate, options.weight_decay),
            _adamw(list(others.values()), options.learning_rate, 0.0),
        ]

    @abstractmethod
    def sample_example(self, rng: random.Random) -> tuple[NoisedText, Tensor]:
        """Returns a noised text, and the label of each of its `rows`: a token id, or a distribution."""

    @abstractmethod
    def save_model(self, out: Path) -> None:
        """Writes a transformers checkpoint, with its tokenizer."""

    def learning_rate(self, step: int) -> float:
        warmup, steps = min(self.options.warmup, self.num_steps // 4), self.num_steps
        return self.options.learning_rate * min((step + 1) / (warmup + 1), 1, 2 * (steps - step) / steps)

    def compute_gradients(self, step: int) -> float:
        self.module.zero_grad()
        rng = random.Random(f"{self.seed} {step}")
        texts, labels = zip(*(self.sample_example(rng) for _ in range(self.options.batch)), strict=True)
        # Every masked token has the same weight. The ELBO's weight of 1/t is much noisier in a short run.
        loss = nn.functional.cross_entropy(packed_logits(self.module, texts), torch.cat(labels).to(self.module.device))
        loss.backward()
        return loss.item()

    def export(self, out: Path) -> dict[str, str]:
        self.save_model(out)
        return {"model": str(out), "method": "plain"}


def noise_level(rng: random.Random) -> float:
    """The probability that a token is masked. It is often 1, since fast decoding commits most tokens from there."""
    return 1.0 if rng.random() < _ALL_MASKED else rng.random()


def _adamw(weights: list[nn.Parameter], lr: float, weight_decay: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(weights, lr, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)
