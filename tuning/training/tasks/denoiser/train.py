"""A whole training, from scratch or from a causal model. Each carries on from what its folder holds."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from outrider.platform.backends.loader import resolve_device
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.core.files import write_atomically
from outrider.platform.profiling.machine import default_threads, has_device
from outrider.platform.sampling.sampler import derive_key
from outrider.platform.settings.schema import build
from outrider.tuning.output import OutputFolder
from outrider.tuning.output.names import DENOISER_FILES
from outrider.tuning.progress import ProgressCallback, no_progress
from outrider.tuning.results.tracking import TrainingTracker
from outrider.tuning.training.experiment import Experiment
from outrider.tuning.training.folder import export, open_training_folder
from outrider.tuning.training.storage import MetricsLog
from outrider.tuning.training.tasks.denoiser.conversion import ConversionTask
from outrider.tuning.training.tasks.denoiser.options import ConversionOptions, DenoiserTrainingOptions, ScratchOptions
from outrider.tuning.training.tasks.denoiser.replies import ConversionReplies
from outrider.tuning.training.tasks.denoiser.scratch import ScratchTask
from outrider.tuning.training.tasks.denoiser.task import DenoiserTask
from outrider.tuning.training.tasks.denoiser.trainer import DenoiserTrainer

_REPORT_SECONDS = 5.0  # a write to MLflow takes longer than a step


@dataclass(frozen=True)
class DenoiserResult:
    steps: int
    metrics: dict[str, float]  # of the last step
    decoder_file: str
    tracking: str | None  # the MLflow address, unless it failed


def train_from_scratch(
    config: DecoderConfig,
    out: Path,
    seed: int = 0,
    tracking: str | None = None,
    progress: ProgressCallback = no_progress,
) -> DenoiserResult:
    """`config` gives the options, the device and the threads. Its model plays no part."""
    options, device = build(ScratchOptions, config.options, "denoiser training option"), _take_device(config)
    fingerprints = {"kind": "denoiser from scratch"}
    with open_training_folder(out.resolve(), fingerprints, None, exports=DENOISER_FILES, tracking=tracking) as output:
        torch.manual_seed(derive_key(seed, 0))
        return _Run(ScratchTask(options), options, seed, output, device).complete(tracking, progress)


def convert(experiment: Experiment, out: Path, progress: ProgressCallback = no_progress) -> DenoiserResult:
    options = build(ConversionOptions, experiment.options, "conversion option")
    replies, device = ConversionReplies(experiment), _take_device(experiment.decoder)
    fingerprints, source = experiment.fingerprints("denoiser", replies.checkpoint), (experiment, replies.checkpoint)
    with open_training_folder(out.resolve(), fingerprints, source, tracking=experiment.tracking) as output:
        texts = replies.write(output.folder / "text.jsonl", progress)
        course, keys = ConversionTask(options, replies.checkpoint, texts), [text.key for text in texts]
        run = _Run(course, options, experiment.params.seed or 0, output, device, keys)
        return run.complete(experiment.tracking, progress)


class _Run:
    def __init__(
        self,
        course: DenoiserTask,
        options: DenoiserTrainingOptions,
        seed: int,
        out: OutputFolder,
        device: str,
        texts: Sequence[str] = (),
    ) -> None:
        self._course, self._options, self._seed, self._out = course, options, seed, out
        # Named for all that decides the weights, so that other options do not resume this run.
        self._folder = (
            out.folder / "runs" / hashlib.sha256(repr((asdict(options), seed, texts)).encode()).hexdigest()[:12]
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        course.network.to(device)
        self._trainer = DenoiserTrainer(course, options, seed, self._folder / "checkpoint.pt")

    def complete(self, address: str | None, progress: ProgressCallback) -> DenoiserResult:
        tracker, status = self._open_tracker(address), "FAILED"
        try:
            self._fit(tracker, progress)
            decoder_file = export(self._out, self._write_model, {})
            status = "FINISHED"
        finally:
            tracker.close(status)
        tracked = tracker.address if tracker.run else None
        return DenoiserResult(self._trainer.step, self._trainer.metrics, decoder_file, tracked)

    def _write_model(self, folder: Path) -> dict[str, str]:
        self._course.export(folder)
        return {"model": str(folder), "method": "plain"}

    def _open_tracker(self, address: str | None) -> TrainingTracker:
        note = self._folder / "mlflow_run"
        tracker = TrainingTracker(
            address, self._out.folder, "train denoiser", note.read_text() if note.exists() else None
        )
        if tracker.run:
            write_atomically(note, tracker.run)
        tracker.log_params(asdict(self._options) | {"seed": self._seed, "folder": self._folder.name})
        return tracker

    def _fit(self, tracker: TrainingTracker, progress: ProgressCallback) -> None:
        trainer, journal, reported_at = self._trainer, MetricsLog(self._folder / "metrics.jsonl"), time.monotonic()
        journal.recover()
        try:
            for _ in trainer.fit():
                journal.append(trainer.step, trainer.metrics)
                progress("training", trainer.step, self._options.steps)
                if time.monotonic() - reported_at >= _REPORT_SECONDS:
                    tracker.log_metrics(journal.news())
                    reported_at = time.monotonic()
        finally:
            tracker.log_metrics(journal.news())


def _take_device(config: DecoderConfig) -> str:
    if not has_device(device := resolve_device(config)):
        raise InputError(f"torch finds no {device} device here. Use --device cpu.")
    torch.set_num_threads(config.threads or default_threads())
    return device
