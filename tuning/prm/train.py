"""A whole training: check, label, cache the features, fit, export. Each step carries on from what the folder holds."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import cast

import torch

from outrider.pipelines.decoder import Decoder
from outrider.platform.config import anchored
from outrider.platform.errors import InputError
from outrider.platform.loading import plan_model
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.prompts import sample
from outrider.platform.sampling import GREEDY_BELOW
from outrider.tuning.measure import Progress, no_progress
from outrider.tuning.prm.fitting import KIND, Options, RewardRun
from outrider.tuning.prm.lessons import Lesson, lessons
from outrider.tuning.prm.record import Record, append_record, read_records
from outrider.tuning.prm.rollouts import Labeller, Question
from outrider.tuning.scoring import Scoring
from outrider.tuning.training.example import prompt_key
from outrider.tuning.training.experiment import Experiment, model_fingerprint, recorded_name
from outrider.tuning.training.folder import export, open_training_folder
from outrider.tuning.training.train import Outcome, fit, open_tracker, shared_settings


def train(experiment: Experiment, out: Path, progress: Progress = no_progress) -> Outcome:
    """The decoder's model writes the solutions. Its draft model, if it has one, is the backbone."""
    config, out = replace(experiment.decoder, **anchored(shared_settings(experiment.decoder), Path())), out.resolve()
    if config.placement != "local" or config.reward:
        raise InputError("train prm takes no --placement or --reward. Leave them out.")
    options = cast(Options, KIND.configure(experiment.options))
    source = Decoder(replace(config, method="plain", options={}, draft=None))
    frozen = replace(config, quantization={})
    if config.draft:
        frozen = replace(frozen, model=config.draft, revision=config.draft_revision, max_model_len=None)
    taps = KIND.taps(options, backbone := Checkpoint(frozen.model_source))
    window = min(backbone.window, plan_model(backbone, frozen, "target").capacity)
    questions, labeller = (
        pose(experiment, source),
        Labeller(source, options.separator, options.solutions, options.rollouts),
    )
    source.check_weights(with_draft=False)

    labelling = {name: repr(getattr(options, name)).encode().hex() for name in ("solutions", "rollouts", "separator")}
    fingerprints, target = experiment.fingerprints("prm", source.checkpoint) | labelling, source.checkpoint
    with open_training_folder(out, fingerprints, (experiment, target), tracking=experiment.tracking) as output:
        out = output.folder
        with source:
            records = label(labeller, questions, out / "labels.jsonl", progress)
        name = recorded_name(out, model_fingerprint(frozen, backbone))
        texts = [lesson for record in records for lesson in lessons(record, backbone.stock_tokenizer, window, name)]
        _check_lessons(texts, backbone, window)
        run = RewardRun(KIND, options, frozen, taps, texts, experiment.params.seed or 0, out)
        _cache_features(run, experiment.cache_bytes, backbone.config.hidden_size, progress)
        if config.threads:
            torch.set_num_threads(config.threads)
        tracker, status = open_tracker(run, experiment.tracking), "FAILED"
        try:
            trainer = fit(run, 1, tracker, progress)
            metrics = trainer.metrics | _counts(records, texts)
            if (auc := run.held_out_auc(trainer.learner)) is not None:
                metrics["held_out/auc"] = auc
            tracker.curves({run.steps: metrics})
            settings = shared_settings(replace(config, draft=None, draft_revision=None))
            decoder_file = export(output, trainer.learner.export, settings)
            status = "FINISHED"
        finally:
            tracker.close(status)
    tokens, address = sum(len(text.tokens) for text in texts), tracker.address if tracker.run else None
    return Outcome("prm", len(records), tokens, run.steps, metrics, decoder_file, address)


def pose(experiment: Experiment, source: Decoder) -> list[Question]:
    """A repeated prompt is posed once, so that it cannot be both trained on and held out."""
    questions = {}
    for prompt in sample(experiment.prompts, experiment.limit):
        prompt = replace(prompt, scorer=prompt.scorer or "number")  # a reply with steps never equals its reference
        if not Scoring().scorer_for(prompt):
            raise InputError(f"{prompt.where} has no reference to check its solutions by. Give every prompt one.")
        ids, params = source.job(prompt, experiment.params, experiment.raw)
        if params.temperature < GREEDY_BELOW:
            raise InputError("Rollouts must differ, and greedy ones cannot. Give a --temperature above 0.")
        key = prompt_key(ids, params.max_tokens)
        questions[key] = Question(key, prompt, ids, params)
    if len(questions) < 2:
        raise InputError("Training needs at least two different prompts, since one is held out. Give more.")
    return list(questions.values())


def label(labeller: Labeller, questions: list[Question], path: Path, progress: Progress) -> list[Record]:
    """In order of key. Those on disk are kept, and the others are added a batch at a time."""
    records, size = read_records(path), labeller.decoder.config.max_batch // 2 + 1
    missing = [question for question in questions if question.key not in records]
    for start in range(0, len(missing), size):
        progress("labelling steps by rollouts", len(questions) - len(missing) + start, len(questions))
        for record in labeller.label(missing[start : start + size]):
            append_record(path, record)
            records[record.key] = record
    return [records[key] for key in sorted(question.key for question in questions)]


def _check_lessons(texts: list[Lesson], backbone: Checkpoint, window: int) -> None:
    if len({text.problem for text in texts}) < 2:
        raise InputError(
            f"The problems are too long for the {window:,} tokens of {backbone.name}. Name another --draft."
        )
    if len(labels := {label for text in texts for label in text.labels}) == 1:
        fix = "harder problems" if labels.pop() else "easier problems, a larger --model or more --max-tokens"
        raise InputError(f"Every reply got the same score, so there is nothing to learn. Try {fix}.")


def _cache_features(run: RewardRun, budget: int, width: int, progress: Progress) -> None:
    corpus = run.corpus()
    corpus.store.open(budget, {text.key for text in run.texts})
    for done, text in enumerate(run.texts):
        if text.key not in corpus.store and corpus.store.has_room(text, width):
            progress("caching features", done, len(run.texts))
            corpus.store.put(text.key, corpus.teacher.features(text))


def _counts(records: list[Record], texts: list[Lesson]) -> dict[str, float]:
    return {
        "labelled_steps": sum(len(text.labels) for text in texts),
        "solved": fmean(reply.score for record in records for reply in record.replies if not reply.given),
    }
