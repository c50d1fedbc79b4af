"""A whole training, from scratch or from a causal model. Each carries on from what its folder holds."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from outrider.platform.config import DecoderConfig
from outrider.platform.errors import InputError
from outrider.platform.files import write_atomically
from outrider.platform.loading import chosen_device
from outrider.platform.machine import default_threads, has_device
from outrider.platform.sampling import derive
from outrider.platform.schema import build
from outrider.tuning.denoiser.conversion import Conversion
from outrider.tuning.denoiser.course import Course
from outrider.tuning.denoiser.marks import write_decoder_file
from outrider.tuning.denoiser.options import ConversionOptions, Options, ScratchOptions
from outrider.tuning.denoiser.replies import Replies
from outrider.tuning.denoiser.scratch import Scratch
from outrider.tuning.denoiser.trainer import Trainer
from outrider.tuning.measure import Progress, no_progress
from outrider.tuning.tracking import TrainingTracker
from outrider.tuning.training.experiment import Experiment, claimed
from outrider.tuning.training.journal import Journal
from outrider.tuning.training.migration import upgrade_folder

_REPORT_SECONDS = 5.0  # a write to MLflow takes longer than a step


@dataclass(frozen=True)
class Outcome:
    steps: int
    metrics: dict[str, float]  # of the last step
    decoder_file: str
    tracking: str | None  # the MLflow address, unless it failed


def train_from_scratch(
    config: DecoderConfig, out: Path, seed: int = 0, tracking: str | None = None, progress: Progress = no_progress
) -> Outcome:
    """`config` gives the options, the device and the threads. Its model plays no part."""
    options, device = build(ScratchOptions, config.options, "denoiser training option"), _take_device(config)
    with _claimed(out := out.resolve(), {"kind": "denoiser from scratch"}):
        torch.manual_seed(derive(seed, 0))
        return _Run(Scratch(options), options, seed, out, device).complete(tracking, progress)


def convert(experiment: Experiment, out: Path, progress: Progress = no_progress) -> Outcome:
    options = build(ConversionOptions, experiment.options, "conversion option")
    replies, device = Replies(experiment), _take_device(experiment.decoder)
    upgrade_folder(out := out.resolve(), experiment.decoder, replies.checkpoint)
    with _claimed(out, experiment.fingerprints("denoiser", replies.checkpoint)):
        texts = replies.write(out / "text.jsonl", progress)
        course, keys = Conversion(options, replies.checkpoint, texts), [text.key for text in texts]
        run = _Run(course, options, experiment.params.seed or 0, out, device, keys)
        return run.complete(experiment.tracking, progress)


class _Run:
    def __init__(
        self, course: Course, options: Options, seed: int, out: Path, device: str, texts: Sequence[str] = ()
    ) -> None:
        self._course, self._options, self._seed, self._out = course, options, seed, out
        # Named for all that decides the weights, so that other options do not resume this run.
        self._folder = out / "runs" / hashlib.sha256(repr((asdict(options), seed, texts)).encode()).hexdigest()[:12]
        self._folder.mkdir(parents=True, exist_ok=True)
        course.network.to(device)
        self._trainer = Trainer(course, options, seed, self._folder / "checkpoint.pt")

    def complete(self, address: str | None, progress: Progress) -> Outcome:
        tracker, status = self._open_tracker(address), "FAILED"
        try:
            self._fit(tracker, progress)
            self._course.export(self._out)
            decoder_file = write_decoder_file(self._out)
            status = "FINISHED"
        finally:
            tracker.close(status)
        tracked = tracker.address if tracker.run else None
        return Outcome(self._trainer.step, self._trainer.metrics, str(decoder_file), tracked)

    def _open_tracker(self, address: str | None) -> TrainingTracker:
        note = self._folder / "mlflow_run"
        tracker = TrainingTracker(address, self._out, "train denoiser", note.read_text() if note.exists() else None)
        if tracker.run:
            write_atomically(note, tracker.run)
        tracker.describe(asdict(self._options) | {"seed": self._seed, "folder": self._folder.name})
        return tracker

    def _fit(self, tracker: TrainingTracker, progress: Progress) -> None:
        trainer, journal, reported_at = self._trainer, Journal(self._folder / "metrics.jsonl"), time.monotonic()
        journal.recover()
        try:
            for _ in trainer.fit():
                journal.append(trainer.step, trainer.metrics)
                progress("training", trainer.step, self._options.steps)
                if time.monotonic() - reported_at >= _REPORT_SECONDS:
                    tracker.curves(journal.news())
                    reported_at = time.monotonic()
        finally:
            tracker.curves(journal.news())


def _take_device(config: DecoderConfig) -> str:
    if not has_device(device := chosen_device(config)):
        raise InputError(f"torch finds no {device} device here. Use --device cpu.")
    torch.set_num_threads(config.threads or default_threads())
    return device


@contextmanager
def _claimed(out: Path, fingerprints: dict[str, str]) -> Iterator[None]:
    taken = [name for name in ("config.json", "prompts.jsonl") if os.path.lexists(out / name)]
    if taken and not (out / "experiment.yaml").exists():
        raise InputError(f"{out} already has {taken[0]}, which training would replace. Give another --out.")
    with claimed(out, fingerprints):
        yield
