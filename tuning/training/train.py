"""A whole training: check, write the text, fit, export. Each step carries on from what the folder holds."""

import logging
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.pipelines.speculative.head_detection import open_draft_model
from outrider.platform.backends.loader import resolve_device
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.revisions import pin_revisions
from outrider.platform.config import DecoderConfig, resolve_paths
from outrider.platform.core.errors import InputError
from outrider.platform.core.files import write_atomically
from outrider.platform.prompts import sample_prompts
from outrider.platform.text.tokenizer import Tokenizer
from outrider.tuning.progress import ProgressCallback, no_progress
from outrider.tuning.results.tracking import TrainingTracker
from outrider.tuning.training.data import TrainingText, append_text, prompt_key, read_texts
from outrider.tuning.training.experiment import Experiment
from outrider.tuning.training.feature_task import FeatureTask, TaskSpec
from outrider.tuning.training.features import FeatureExtractor, FeatureStore
from outrider.tuning.training.folder import export, open_training_folder
from outrider.tuning.training.registry import find_task
from outrider.tuning.training.trainer import Trainer

log = logging.getLogger(__name__)

_SHARED_SETTINGS = ("model", "revision", "max_model_len", "draft", "draft_revision", "chat_template_kwargs")
_REPORT_SECONDS = 1.0  # a write to MLflow can take longer than a step


@dataclass(frozen=True)
class TrainingResult:
    kind: str
    texts: int
    tokens: int  # that the target wrote
    steps: int
    metrics: dict[str, float]  # of the last step
    decoder_file: str
    tracking: str | None  # the MLflow address, unless it failed


def train(experiment: Experiment, out: Path, progress: ProgressCallback = no_progress) -> TrainingResult:
    kind, config = find_task(experiment.kind), experiment.decoder
    config = replace(config, **resolve_paths(shared_settings(config), Path()))  # workers start in another folder
    options = kind.configure({"batch": max(kind.options.batch, experiment.workers), **experiment.options})
    target = Decoder(replace(config, method="plain", options={}, draft=None))
    taps, jobs = kind.aux_hidden_layers(options, target.checkpoint), distinct_jobs(experiment, target)
    _check_draft(kind, config, target)
    if experiment.workers > options.batch:
        raise InputError(f"{experiment.workers} workers cannot share a batch of {options.batch}. Raise batch.")
    target.check_weights(with_draft=False)
    if config.threads:
        torch.set_num_threads(config.threads)

    out, fingerprints = out.resolve(), experiment.fingerprints(kind.name, target.checkpoint)
    folder = open_training_folder(out, fingerprints, (experiment, target.checkpoint), tracking=experiment.tracking)
    with folder as output, _cluster(experiment):
        out = output.folder
        texts = _prepare(experiment, jobs, taps, target.tokenizer.eos_token_ids, out, progress)
        run = FeatureTask(kind, options, config, taps, texts, experiment.params.seed or 0, out)
        tracker, status = open_tracker(run, experiment.tracking), "FAILED"
        try:
            trainer = fit(run, experiment.workers, tracker, progress)
            decoder_file = export(output, trainer.module.export, shared_settings(config))
            status = "FINISHED"
        finally:
            tracker.close(status)
    tokens, address = sum(len(text.reply) for text in texts), tracker.address if tracker.run else None
    return TrainingResult(kind.name, len(texts), tokens, run.num_steps, trainer.metrics, decoder_file, address)


def distinct_jobs(experiment: Experiment, target: Decoder) -> dict[str, Job]:
    """By key, so that a repeated prompt is answered once, and cannot be both trained on and held out."""
    if experiment.params.stop_strings:
        raise InputError("Training text ends only at an end token or --max-tokens. Leave --stop out.")
    if experiment.decoder.placement != "local":
        raise InputError("Training is spread with --workers, not with a placement. Leave placement out.")
    prompts = sample_prompts(experiment.prompts, experiment.limit)
    jobs = (target.make_job(prompt, experiment.params, experiment.raw) for prompt in prompts)
    distinct = {prompt_key(ids, params.max_tokens): (ids, params) for ids, params in jobs}
    if len(distinct) < 2:
        raise InputError("Training needs at least two different prompts, since one is held out. Give more.")
    return distinct


def _check_draft(kind: TaskSpec, config: DecoderConfig, target: Decoder) -> None:
    if kind.needs_draft and not config.draft:
        raise InputError(f"Training {kind.name} needs a draft model. Name one with --draft.")
    if config.draft and not kind.needs_draft:
        raise InputError(f"Training {kind.name} uses no draft model. Leave it out.")
    if config.draft:
        target.tokenizer.check_same_vocab(
            Tokenizer(open_draft_model(config.draft_source, target.checkpoint, f"training {kind.name}"))
        )


def _cluster(experiment: Experiment) -> AbstractContextManager[None]:
    """Taken before the text is written, so that a refusal does not come hours in. One worker needs no Ray."""
    if experiment.workers == 1:
        return nullcontext()
    from outrider.tuning.training.distributed import cluster_for

    return cluster_for(experiment.workers, resolve_device(experiment.decoder))


def _prepare(
    experiment: Experiment,
    jobs: dict[str, Job],
    taps: tuple[int, ...],
    end_ids: frozenset[int],
    out: Path,
    progress: ProgressCallback,
) -> list[TrainingText]:
    """The text of every job, with as many of their features on disk as fit."""
    teacher, store = FeatureExtractor(experiment.decoder, taps), FeatureStore(out / "features", taps)
    texts = {key: text for key, text in read_texts(out / "text.jsonl").items() if key in jobs}
    store.open(experiment.cache_bytes, texts)
    for example in teacher.generate({key: job for key, job in jobs.items() if key not in texts}, end_ids):
        store.put(example.text.key, example.features)  # first, so that no text is ever left with another's features
        append_text(out / "text.jsonl", example.text)
        texts[example.text.key] = example.text
        progress("writing the training text", len(texts), len(jobs))

    width = Checkpoint(experiment.decoder.model_source).config.get_text_config().hidden_size
    missing = [text for key, text in texts.items() if key not in store]
    for done, text in enumerate(missing):
        if store.has_room(text, width):
            progress("caching features", done, len(missing))
            store.put(text.key, teacher.extract(text))
    if left := sum(text.key not in store for text in missing):
        log.info("The features of %d of %d texts are over --cache-gb, and will be recomputed.", left, len(texts))
    return [texts[key] for key in sorted(texts)]


def open_tracker(run: FeatureTask, address: str | None) -> TrainingTracker:
    note = run.folder / "mlflow_run"
    tracker = TrainingTracker(address, run.out, f"train {run.spec.name}", note.read_text() if note.exists() else None)
    run.folder.mkdir(parents=True, exist_ok=True)
    if tracker.run:
        write_atomically(note, tracker.run)
    tracker.log_params(asdict(run.options) | {"texts": len(run.texts), "seed": run.seed, "folder": run.folder.name})
    return tracker


def fit(run: FeatureTask, workers: int, tracker: TrainingTracker, progress: ProgressCallback) -> Trainer:
    journal, reported_at = run.journal(), 0.0
    journal.recover()

    def report(at_once: bool = False) -> None:
        nonlocal reported_at
        if (at_once or time.monotonic() - reported_at >= _REPORT_SECONDS) and (steps := journal.news()):
            tracker.log_metrics(steps)
            epoch = (max(steps) - 1) // run.steps_per_epoch + 1
            progress(f"training, epoch {epoch} of {run.options.epochs}", max(steps), run.num_steps)
            reported_at = time.monotonic()

    progress("starting to train", 0, run.num_steps)
    try:
        if workers > 1:
            from outrider.tuning.training.distributed import fit_on_workers

            fit_on_workers(run, workers, report)
        trainer = Trainer(run)
        trainer.fit(report)  # after workers, it only reads their last checkpoint
    finally:
        report(at_once=True)
    return trainer


def shared_settings(config: DecoderConfig) -> dict[str, object]:
    """What a decoder must share with the training for the module to see the states that it learnt from."""
    pinned = pin_revisions(config, with_draft=False)
    return {key: value for key, value in pinned.values().items() if key in _SHARED_SETTINGS}
