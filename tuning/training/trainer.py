"""The one training loop, and the interface of what it trains."""

import math
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.core.files import refuse_newer_version
from outrider.tuning.training.storage import MetricsLog, save_atomically

FORMAT_VERSION = 1
SAVE_SECONDS = 60.0  # between checkpoints, and so the most work that a kill can lose


class TrainingTask(ABC):
    """A module with its data, loss and optimizers.

    A step's batch and noise must depend only on the seed and the step's number, so that a resumed run ends with the
    same weights as an unbroken one. Steps count from 0.
    """

    module: nn.Module
    optimizers: list[torch.optim.Optimizer]
    num_steps: int
    eval_interval: int  # steps between evaluations. The last step is always followed by one
    max_grad_norm: float | None = 1.0

    @abstractmethod
    def learning_rate(self, step: int) -> float: ...

    @abstractmethod
    def compute_gradients(self, step: int) -> float:
        """Replaces the module's gradients with those of this step's batch, and returns the batch's mean loss."""

    @abstractmethod
    def evaluate(self) -> dict[str, float]:
        """Returns the metrics on the held-out data."""

    @abstractmethod
    def export(self, out: Path) -> dict[str, Any]:
        """Writes the trained files into an empty folder, and returns the decoder settings that use them."""

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.module.state_dict(), "optimizers": [each.state_dict() for each in self.optimizers]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.module.load_state_dict(state["network"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


class Trainer:
    """Runs a task's steps, with gradient clipping, evaluation, checkpoints and a log of the metrics."""

    def __init__(self, task: TrainingTask, folder: Path | None = None, rank: int = 0) -> None:
        """Resumes from the checkpoint in `folder`, to which only rank 0 writes. With no folder, nothing is saved."""
        self.task, self._save_to = task, folder if rank == 0 else None
        self.step = 0  # how many steps are done
        self.metrics: dict[str, float] = {}  # of the last step
        if folder and (path := folder / "checkpoint.pt").exists():
            self._load_checkpoint(path)

    def fit(self, after_step: Callable[[], None] = lambda: None) -> None:
        task, saved_at = self.task, time.monotonic()
        while self.step < task.num_steps:
            self.metrics = self._train_step()
            self.step += 1
            is_last = self.step == task.num_steps
            if is_last or self.step % task.eval_interval == 0:
                with torch.no_grad():
                    self.metrics |= {f"held_out/{name}": value for name, value in task.evaluate().items()}
            if self._save_to:
                MetricsLog(self._save_to).append(self.step, self.metrics)
                if is_last or time.monotonic() - saved_at >= SAVE_SECONDS:
                    progress = {"version": FORMAT_VERSION, "step": self.step, "metrics": self.metrics}
                    save_atomically(progress | task.state_dict(), self._save_to / "checkpoint.pt")
                    saved_at = time.monotonic()
            after_step()

    def _train_step(self) -> dict[str, float]:
        task = self.task
        loss, learning_rate = task.compute_gradients(self.step), task.learning_rate(self.step)
        norm = nn.utils.clip_grad_norm_(task.module.parameters(), task.max_grad_norm) if task.max_grad_norm else 0
        if not math.isfinite(loss + float(norm)):
            raise OutriderError(f"The loss or its gradient is not finite at step {self.step}. Lower learning_rate.")
        for optimizer in task.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
        return {"loss": loss, "learning_rate": learning_rate}

    def _load_checkpoint(self, path: Path) -> None:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            refuse_newer_version(path, state["version"], FORMAT_VERSION)
            self.task.load_state_dict(state)
        except (RuntimeError, OSError, EOFError, KeyError, pickle.UnpicklingError):
            raise InputError(f"{path} is damaged. Delete it to train again from the first step.") from None
        self.step, self.metrics = state["step"], state["metrics"]
