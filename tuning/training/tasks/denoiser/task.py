"""The training task that both ways of making a denoiser share: cross-entropy at the masks of noised texts."""

import random
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from outrider.platform.core.segments import Mask
from outrider.platform.settings.schema import Checked, option
from outrider.tuning.training.tasks.denoiser.muon import Muon
from outrider.tuning.training.trainer import TrainingTask


@dataclass(frozen=True)
class DenoiserOptions(Checked):
    """The options that training from scratch and conversion share."""

    steps: int = option(4000, "Updates of the weights", low=1)
    batch: int = option(32, "Texts in a step", low=1)
    learning_rate: float = option(3e-3, "The peak learning rate, which decays over the last half", low=0, high=10)
    warmup: int = option(50, "Steps over which the learning rate rises to its peak", low=0)
    weight_decay: float = option(0.05, "Weight decay, for the layers' matrices only", low=0, high=10)
    optimizer: Literal["muon", "adamw"] = option("muon", "For the layers' matrices; other weights always use adamw")
    block_size: int = option(4, "The block size under block attention", low=1)
    score_every: int = option(500, "Steps between evaluations on held-out texts", low=1)


@dataclass(frozen=True)
class NoisedText:
    """A text in which some tokens are masked, as the input of a pass."""

    tokens: Sequence[int]
    positions: Sequence[int]
    attention_mask: Mask
    rows: Sequence[int]  # whose logits are wanted


def packed_logits(model: PreTrainedModel, texts: Sequence[NoisedText]) -> Tensor:
    """Runs texts of any lengths in one pass, each under its own mask. Returns the logits of their `rows`, in order."""
    places, height, width = _pack([len(text.tokens) for text in texts])
    tokens, positions = torch.zeros(2, height, width, dtype=torch.long).numpy()
    attention_mask, wanted = torch.eye(width, dtype=torch.bool).repeat(height, 1, 1, 1).numpy(), []
    for text, (line, start) in zip(texts, places, strict=True):
        span = slice(start, start + len(text.tokens))
        tokens[line, span], positions[line, span] = text.tokens, text.positions
        attention_mask[line, 0, span, span] = text.attention_mask
        wanted += [line * width + start + row for row in text.rows]
    ids, position_ids = (torch.as_tensor(each, device=model.device) for each in (tokens, positions))
    bias = torch.where(torch.as_tensor(attention_mask, device=model.device), 0.0, -torch.inf)
    hidden = model.base_model(ids, attention_mask=bias, position_ids=position_ids, use_cache=False).last_hidden_state
    return model.get_output_embeddings()(hidden.flatten(0, 1)[wanted])


def _pack(lengths: Sequence[int]) -> tuple[list[tuple[int, int]], int, int]:
    """Each text's line and start, and the shape that holds them. The longest go first, each to the emptiest line."""
    filled = [0] * max(1, len(lengths) // 2)  # a long and a short text to a line leave little padding
    places = [(0, 0)] * len(lengths)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        line = filled.index(min(filled))
        places[index] = line, filled[line]
        filled[line] += lengths[index]
    return places, len(filled), max(filled)


_ALL_MASKED = 0.35  # the share of blocks whose noise level is 1


class DenoiserTask(TrainingTask):
    """Trains every weight of a transformers model to fill masks. A subclass supplies the noised texts."""

    module: PreTrainedModel

    def __init__(self, module: PreTrainedModel, options: DenoiserOptions, seed: int, device: str) -> None:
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

    def sample_noise_level(self, rng: random.Random) -> float:
        """The probability that a token is masked. It is often 1, since fast decoding commits most tokens from there."""
        return 1.0 if rng.random() < _ALL_MASKED else rng.random()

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


def _adamw(weights: list[nn.Parameter], lr: float, weight_decay: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(weights, lr, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)
