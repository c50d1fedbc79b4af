"""Trains a denoiser from start to end, from scratch or from a causal model, resuming from the output folder."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from outrider.pipelines.decoder import Decoder
from outrider.platform.backends.loader import resolve_device
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.profiling.machine import default_threads, has_device
from outrider.platform.settings.schema import build
from outrider.tuning.output import OutputFolder
from outrider.tuning.output.names import DENOISER_FILES
from outrider.tuning.progress import ProgressCallback, no_progress
from outrider.tuning.training.data import load_or_generate_texts
from outrider.tuning.training.experiment import Experiment, run_folder
from outrider.tuning.training.features import FeatureExtractor
from outrider.tuning.training.folder import export, open_training_folder
from outrider.tuning.training.tasks.denoiser.conversion import ConversionOptions, ConversionTask, check_convertible
from outrider.tuning.training.tasks.denoiser.scratch import ScratchOptions, ScratchTask
from outrider.tuning.training.tasks.denoiser.task import DenoiserTask
from outrider.tuning.training.train import TrackedRun
from outrider.tuning.training.trainer import Trainer


@dataclass(frozen=True)
class DenoiserResult:
    """What `outrider train denoiser` prints."""

    steps: int
    metrics: dict[str, float]  # of the last step
    decoder_file: str
    tracking: str | None  # the MLflow address, or None if tracking failed


def train_from_scratch(
    config: DecoderConfig,
    out: Path,
    seed: int = 0,
    tracking: str | None = None,
    progress: ProgressCallback = no_progress,
) -> DenoiserResult:
    """Only the options, the device and the threads of `config` are used."""
    options, device = build(ScratchOptions, config.options, "denoiser training option"), _set_up_device(config)
    fingerprints = {"kind": "denoiser from scratch"}
    with open_training_folder(out, fingerprints, None, exports=DENOISER_FILES, tracking=tracking) as output:
        return _fit_and_export(ScratchTask(options, seed, device), (), output, tracking, progress)


def train(experiment: Experiment, out: Path, progress: ProgressCallback = no_progress) -> DenoiserResult:
    """Converts a causal model to block diffusion, by training it on its own replies."""
    options = build(ConversionOptions, experiment.options, "conversion option")
    config = replace(experiment.decoder, method="plain", options={})
    check_convertible(checkpoint := Checkpoint(config.model_source))
    if config.draft or config.placement != "local":
        raise InputError("A conversion runs one model in this process. Leave draft and placement out.")
    jobs = experiment.distinct_jobs(source := Decoder(config))
    source.check_weights(with_draft=False)
    device, fingerprints = _set_up_device(config), experiment.fingerprints("denoiser", checkpoint)
    with open_training_folder(out, fingerprints, (experiment, checkpoint), tracking=experiment.tracking) as output:
        texts = load_or_generate_texts(output.folder, jobs, FeatureExtractor(config, ()).generate_texts, progress)
        task = ConversionTask(options, checkpoint, texts, experiment.params.seed or 0, device)
        return _fit_and_export(task, [text.key for text in texts], output, experiment.tracking, progress)


def _fit_and_export(
    task: DenoiserTask, text_keys: Sequence[str], output: OutputFolder, tracking: str | None, progress: ProgressCallback
) -> DenoiserResult:
    folder = run_folder(output.folder, (asdict(task.options), task.seed, text_keys))
    trainer = Trainer(task, folder)
    with TrackedRun("denoiser", folder, asdict(task.options) | {"seed": task.seed}, tracking) as tracked:
        trainer.fit(lambda: progress("training", tracked.poll(), task.num_steps))
        decoder_file = export(output, task.export, {})
    return DenoiserResult(trainer.step, trainer.metrics, decoder_file, tracked.address)


def _set_up_device(config: DecoderConfig) -> str:
    if not has_device(device := resolve_device(config)):
        raise InputError(f"torch finds no {device} device here. Use --device cpu.")
    torch.set_num_threads(config.threads or default_threads())
    return device
