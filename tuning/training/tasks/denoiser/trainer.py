"""The training loop. A step depends only on the seed and its number, so a resumed run ends as an unbroken one does."""

import math
import pickle
import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.core.files import refuse_newer_version
from outrider.tuning.training.storage import save_atomically
from outrider.tuning.training.tasks.denoiser.muon import Muon
from outrider.tuning.training.tasks.denoiser.options import DenoiserTrainingOptions
from outrider.tuning.training.tasks.denoiser.packing import packed_logits
from outrider.tuning.training.tasks.denoiser.task import DenoiserTask

FORMAT_VERSION = 1
SAVE_SECONDS = 60.0  # the most work that a kill can lose
_CLIP = 1.0


class DenoiserTrainer:
    def __init__(self, course: DenoiserTask, options: DenoiserTrainingOptions, seed: int, path: Path) -> None:
        self._course, self._options, self._seed, self._path = course, options, seed, path
        self._optimizers = _optimizers(course.network, options)
        self.step = 0
        self.metrics: dict[str, float] = {}  # of the last step
        if path.exists():
            self._restore()

    def fit(self) -> Iterator[None]:
        """Yields after each step."""
        options, saved_at = self._options, time.monotonic()
        while self.step < options.steps:
            self.metrics = self._learn()
            self.step += 1
            if self.step == options.steps or self.step % options.score_every == 0:
                with torch.no_grad():
                    self.metrics |= {f"held_out/{name}": value for name, value in self._course.score().items()}
            if self.step == options.steps or time.monotonic() - saved_at >= SAVE_SECONDS:
                self._save()
                saved_at = time.monotonic()
            yield

    def _learn(self) -> dict[str, float]:
        network, rate = self._course.network, self._options.rate(self.step)
        rng = random.Random(f"{self._seed} {self.step}")
        canvases, targets = zip(*(self._course.sample_example(rng) for _ in range(self._options.batch)), strict=True)
        # Every masked token weighs the same. The bound's weight of 1/t is much noisier, in a short run.
        loss = nn.functional.cross_entropy(packed_logits(network, canvases), torch.cat(targets).to(network.device))
        loss.backward()
        if not math.isfinite(loss.item() + float(nn.utils.clip_grad_norm_(network.parameters(), _CLIP))):
            raise OutriderError(f"The loss or its gradient is not finite at step {self.step}. Lower learning_rate.")
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        network.zero_grad()
        return {"loss": loss.item(), "learning_rate": rate}

    def _save(self) -> None:
        state = {"network": self._course.network.state_dict(), "optimizers": [o.state_dict() for o in self._optimizers]}
        save_atomically({"version": FORMAT_VERSION, "step": self.step, "metrics": self.metrics} | state, self._path)

    def _restore(self) -> None:
        fix = "Delete it to train again from the start."
        try:
            state = torch.load(self._path, map_location="cpu", weights_only=True)
            refuse_newer_version(self._path, state["version"], FORMAT_VERSION)
            self._course.network.load_state_dict(state["network"])
            for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
                optimizer.load_state_dict(saved)
        except (RuntimeError, OSError, EOFError, KeyError, pickle.UnpicklingError):
            raise InputError(f"{self._path} is damaged. {fix}") from None
        self.step, self.metrics = state["step"], state["metrics"]


def _optimizers(network: nn.Module, options: DenoiserTrainingOptions) -> list[torch.optim.Optimizer]:
    weights = dict(network.named_parameters())
    matrices = [weights.pop(name) for name in list(weights) if ".layers." in name and weights[name].ndim == 2]

    def adamw(group: list[nn.Parameter], lr: float, weight_decay: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(group, lr, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)

    chosen = Muon if options.optimizer == "muon" else adamw
    rate = options.learning_rate
    return [chosen(matrices, rate, options.weight_decay), adamw(list(weights.values()), rate, 0.0)]
