"""The training loop of one worker. With a process group, it is one of several that share each batch."""

import math
import pickle
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.core.files import refuse_newer_version
from outrider.platform.sampling.sampler import derive_key
from outrider.tuning.training.data import TrainingExample, TrainingText
from outrider.tuning.training.feature_task import FeatureTask, WeightedMean
from outrider.tuning.training.storage import save_atomically

FORMAT_VERSION = 1
SAVE_SECONDS = 60.0  # the most work that a kill can lose
_CLIP = 1.0


class Trainer:
    def __init__(self, run: FeatureTask, rank: int = 0, workers: int = 1) -> None:
        self._run, self._rank, self._workers = run, rank, workers
        self._corpus, self._path = run.dataset(), run.folder / "checkpoint.pt"
        torch.manual_seed(derive_key(run.seed, 0))
        self.module = run.spec.build_module(run.options, run.decoder, self._corpus).to(self._corpus.device)
        self._weights = [weight for weight in self.module.parameters() if weight.requires_grad]
        self._optimizer = self._make_optimizer()
        self.step = 0
        self.metrics: dict[str, float] = {}  # of the last step
        if self._path.exists():
            self._restore()

    def fit(self, after_step: Callable[[], None] = lambda: None) -> None:
        run, saved_at = self._run, time.monotonic()
        while self.step < run.num_steps:
            self.metrics = self._learn()
            self.step += 1
            if self.step % run.steps_per_epoch == 0:
                self.metrics |= self._score()
            if self._rank == 0:
                run.journal().append(self.step, self.metrics)
                if self.step == run.num_steps or time.monotonic() - saved_at >= SAVE_SECONDS:
                    self._save()
                    saved_at = time.monotonic()
            after_step()

    def _learn(self) -> dict[str, float]:
        """Texts go through one at a time, so none is padded and memory does not grow with the batch."""
        self.module.train()
        self._optimizer.zero_grad(set_to_none=False)
        sums = torch.zeros(2, device=self._corpus.device)
        for text in self._share(self._run.batch(self.step)):
            loss, rows = self.module.loss(self._example(text, self.step))
            if rows:
                loss.backward()
                sums += torch.stack((loss.detach(), loss.new_tensor(rows)))
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        if self._workers > 1:
            for tensor in (sums, *gradients):
                distributed.all_reduce(tensor)
        total, count = float(sums[0]), max(1.0, float(sums[1]))
        for gradient in gradients:
            gradient /= count
        if not math.isfinite(total + float(torch.nn.utils.clip_grad_norm_(self._weights, _CLIP))):
            raise OutriderError(f"The loss or its gradient is not finite at step {self.step}. Lower learning_rate.")
        for group in self._optimizer.param_groups:
            group["lr"] = self._run.learning_rate(self.step)
        self._optimizer.step()
        return {"loss": total / count, "learning_rate": self._run.learning_rate(self.step)}

    @torch.no_grad()
    def _score(self) -> dict[str, float]:
        self.module.eval()
        scores = []
        for text in self._share(self._run.held_out):
            example = self._example(text, 0)
            loss, rows = self.module.loss(example)
            scores.append({"loss": WeightedMean(float(loss), rows)} | self.module.evaluate(example))
        if self._workers > 1:
            shares: list[Any] = [None] * self._workers
            distributed.all_gather_object(shares, scores)
            scores = [score for share in shares for score in share]
        sums: dict[str, WeightedMean] = {}
        for name, mean in (item for score in scores for item in score.items()):
            before = sums.get(name, WeightedMean(0, 0))
            sums[name] = WeightedMean(before.total + mean.total, before.weight + mean.weight)
        return {f"held_out/{name}": total / weight for name, (total, weight) in sums.items() if weight}

    def _share(self, texts: list[TrainingText]) -> list[TrainingText]:
        return texts[self._rank :: self._workers]

    def _example(self, text: TrainingText, step: int) -> TrainingExample:
        example = self._corpus.example(text)
        torch.manual_seed(derive_key(derive_key(self._run.seed, int(text.key, 16)), step))
        return example

    def _make_optimizer(self) -> torch.optim.Optimizer:
        options = self._run.options
        for weight in self._weights:  # every worker must reduce the same tensors, whichever its texts touch
            weight.grad = torch.zeros_like(weight)
        matrices: list[Tensor] = [weight for weight in self._weights if weight.ndim == 2]
        others: list[Tensor] = [weight for weight in self._weights if weight.ndim != 2]
        groups = [{"params": matrices, "weight_decay": options.weight_decay}, {"params": others, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, options.learning_rate, betas=(0.9, 0.99), fused=True)

    def _save(self) -> None:
        state = {"learner": self.module.state_dict(), "optimizer": self._optimizer.state_dict()}
        save_atomically({"version": FORMAT_VERSION, "step": self.step, "metrics": self.metrics} | state, self._path)

    def _restore(self) -> None:
        fix = "Delete it to train again from the start, on the same text."
        try:
            state = torch.load(self._path, map_location="cpu", weights_only=True)
            refuse_newer_version(self._path, state["version"], FORMAT_VERSION)
            self.module.load_state_dict(state["learner"])
            self._optimizer.load_state_dict(state["optimizer"])
        except (RuntimeError, OSError, EOFError, KeyError, pickle.UnpicklingError):
            raise InputError(f"{self._path} is damaged. {fix}") from None
        self.step, self.metrics = state["step"], state["metrics"]
