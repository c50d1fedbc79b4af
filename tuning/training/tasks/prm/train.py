"""Trains a process reward model from start to end: check the input, label, cache the features, fit, and export.

Each stage resumes from what the output folder holds.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import cast

import torch
from torch import nn

from outrider.pipelines.decoder import Decoder
from outrider.platform.backends.loader import plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.models.registry import has_sliding_window, is_native
from outrider.platform.prompts import sample_prompts
from outrider.platform.sampling.params import GREEDY_BELOW
from outrider.platform.settings.schema import option
from outrider.tuning.evaluation.scoring import AnswerScorer
from outrider.tuning.progress import ProgressCallback, no_progress
from outrider.tuning.training.data import TrainingText, num_held_out, prompt_key
from outrider.tuning.training.experiment import (
    Experiment,
    TrainingResult,
    model_fingerprint,
    recorded_name,
    shared_settings,
)
from outrider.tuning.training.feature_task import FeatureRun, TaskSpec, TrainingOptions, TrainModule
from outrider.tuning.training.features import FeatureDataset
from outrider.tuning.training.folder import export, open_training_folder
from outrider.tuning.training.tasks.prm.module import PrmModule, auc
from outrider.tuning.training.tasks.prm.rollouts import (
    EncodedProblem,
    ProblemRecord,
    RolloutLabeller,
    append_record,
    read_records,
)
from outrider.tuning.training.tasks.prm.step_trees import BackboneExtractor, StepTree, build_step_trees
from outrider.tuning.training.train import fit, track

_SAMPLE = 1024  # trees, to which the head is first fitted alone


@dataclass(frozen=True)
class Options(TrainingOptions):
    """The options of `outrider train prm`."""

    solutions: int = option(4, "Solutions that are sampled for each problem", low=1, high=1024)
    rollouts: int = option(3, "Replies that continue from each step of a solution", low=1, high=1024)
    separator: str = option("\n\n", "The text between a reply's steps")
    depth: int | None = option(None, "The backbone's first layers that are kept; by default three fifths", low=1)
    layers: int = option(4, "How many of the last kept layers are trained with the head", low=0)
    batch: int = option(4, "Trees of replies in a step", low=1)
    learning_rate: float = option(1.5e-4, "The peak learning rate, which decays linearly to zero", low=0, high=10)
    held_out: int = option(64, "Problems that are evaluated and not trained on; at most a fifth of all", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.separator:
            raise InputError('separator cannot be empty. For a line break, give separator="\\n", with the quotes.')

    def trained_layers(self, backbone: Checkpoint) -> range:
        depth = self.depth or math.ceil(backbone.num_layers * 3 / 5)
        return range(max(0, depth - self.layers), depth)


@dataclass(frozen=True)
class PrmRun(FeatureRun):
    """A run whose model is the backbone, and whose texts are step trees, in order of their problems' keys."""

    texts: list[StepTree]  # type: ignore[assignment]

    @cached_property
    def held_out(self) -> list[TrainingText]:
        """Whole problems are held out, since the trees of one problem have steps in common."""
        problems = sorted({tree.problem for tree in self.texts})
        last = problems[num_held_out(self.options.held_out, len(problems)) - 1]
        return [tree for tree in self.texts if tree.problem <= last]

    def dataset(self) -> FeatureDataset:
        return replace(super().dataset(), extractor=BackboneExtractor(self.decoder, self.aux_hidden_layers))

    @torch.no_grad()
    def held_out_auc(self, module: nn.Module) -> float | None:
        dataset, trees = self.dataset(), self.texts[: len(self.held_out)]
        logits = torch.cat([module.eval()(dataset.example(tree)).cpu() for tree in trees])
        return auc(logits, torch.tensor([label for tree in trees for label in tree.labels]))


def _aux_hidden_layers(options: Options, backbone: Checkpoint) -> tuple[int, ...]:
    if backbone.denoiser_spec or not is_native(backbone.config) or has_sliding_window(backbone.config):
        raise InputError(
            f"{backbone.name} cannot be a reward model's backbone. "
            "Name a causal Llama, Mistral, Qwen2 or Qwen3 model that has no sliding window with --draft."
        )
    if backbone.hf_tokenizer is None:
        raise InputError(f"{backbone.name} has no tokenizer files, and a reward model reads text. Add them.")
    if (options.depth or 0) > backbone.num_layers:
        raise InputError(f"depth is {options.depth}, and {backbone.name} has {backbone.num_layers} layers. Lower it.")
    return (options.trained_layers(backbone).start,)


def _build_module(options: Options, config: DecoderConfig, dataset: FeatureDataset) -> TrainModule:
    backbone = Checkpoint(config.model_source)
    return PrmModule(backbone, options.trained_layers(backbone), options.separator, islice(dataset, _SAMPLE))


SPEC = TaskSpec(
    name="prm",
    summary="A process reward model",
    options=Options,
    aux_hidden_layers=_aux_hidden_layers,
    build_module=_build_module,
)


def train(experiment: Experiment, out: Path, progress: ProgressCallback = no_progress) -> TrainingResult:
    """The decoder's model generates the solutions. It is also the backbone, unless the decoder has a draft model."""
    config = experiment.resolved_decoder()
    if config.placement != "local" or config.reward:
        raise InputError("train prm takes no --placement or --reward. Leave them out.")
    options = cast(Options, SPEC.configure(experiment.options))
    source = Decoder(replace(config, method="plain", options={}, draft=None))
    frozen = replace(config, quantization={})
    if config.draft:
        frozen = replace(frozen, model=config.draft, revision=config.draft_revision, max_model_len=None)
    layers = SPEC.aux_hidden_layers(options, backbone := Checkpoint(frozen.model_source))
    max_len = min(backbone.max_model_len, plan_model(backbone, frozen, "target").num_kv_slots)
    problems = encode_problems(experiment, source)
    labeller = RolloutLabeller(source, options.separator, options.solutions, options.rollouts)
    source.check_weights(with_draft=False)

    labelling = {name: repr(getattr(options, name)).encode().hex() for name in ("solutions", "rollouts", "separator")}
    fingerprints, target = experiment.fingerprints("prm", source.checkpoint) | labelling, source.checkpoint
    with open_training_folder(out, fingerprints, (experiment, target), tracking=experiment.tracking) as output:
        with source:
            records = label(labeller, problems, output.folder / "labels.jsonl", progress)
        name = recorded_name(output.folder, model_fingerprint(frozen, backbone))
        trees = [tree for record in records for tree in build_step_trees(record, backbone.hf_tokenizer, max_len, name)]
        _check_trees(trees, backbone, max_len)
        run = PrmRun(SPEC, options, frozen, layers, trees, experiment.params.seed or 0, output.folder)
        _cache_features(run, experiment.cache_bytes, progress)
        if config.threads:
            torch.set_num_threads(config.threads)
        with track(run, experiment.tracking) as tracked:
            trainer = fit(run, 1, tracked, progress)
            metrics = trainer.metrics | _counts(records, trees)
            if (auc := run.held_out_auc(trainer.task.module)) is not None:
                metrics["held_out/auc"] = auc
            tracked.add_metrics(run.num_steps, metrics)
            settings = shared_settings(replace(config, draft=None, draft_revision=None))
            decoder_file = export(output, trainer.task.export, settings)
    tokens = sum(len(tree.tokens) for tree in trees)
    return TrainingResult("prm", len(records), tokens, run.num_steps, metrics, decoder_file, tracked.address)


def encode_problems(experiment: Experiment, source: Decoder) -> list[EncodedProblem]:
    """A repeated prompt is used once, so that it cannot be both trained on and held out."""
    questions = {}
    for prompt in sample_prompts(experiment.prompts, experiment.limit):
        prompt = replace(prompt, scorer=prompt.scorer or "number")  # a reply with steps never equals its reference
        if not AnswerScorer().scorer_for(prompt):
            raise InputError(f"{prompt.where} has no reference to check its solutions by. Give every prompt one.")
        ids, params = source.make_job(prompt, experiment.params, experiment.raw)
        if params.temperature < GREEDY_BELOW:
            raise InputError("Rollouts must differ, and greedy ones cannot. Give a --temperature above 0.")
        key = prompt_key(ids, params.max_tokens)
        questions[key] = EncodedProblem(key, prompt, ids, params)
    if len(questions) < 2:
        raise InputError("Training needs at least two different prompts, since one is held out. Give more.")
    return list(questions.values())


def label(
    labeller: RolloutLabeller, questions: list[EncodedProblem], path: Path, progress: ProgressCallback
) -> list[ProblemRecord]:
    """Returns each problem's record, in order of key. Those that the file lacks are added a batch at a time."""
    records, size = read_records(path), labeller.decoder.config.max_batch // 2 + 1
    missing = [question for question in questions if question.key not in records]
    for start in range(0, len(missing), size):
        progress("labelling steps by rollouts", len(questions) - len(missing) + start, len(questions))
        for record in labeller.label(missing[start : start + size]):
            append_record(path, record)
            records[record.key] = record
    return [records[key] for key in sorted(question.key for question in questions)]


def _check_trees(texts: list[StepTree], backbone: Checkpoint, max_len: int) -> None:
    if len({text.problem for text in texts}) < 2:
        raise InputError(
            f"The problems are too long for the {max_len:,} tokens of {backbone.name}. Name another --draft."
        )
    if len(labels := {label for text in texts for label in text.labels}) == 1:
        fix = "harder problems" if labels.pop() else "easier problems, a larger --model or more --max-tokens"
        raise InputError(f"Every reply got the same score, so there is nothing to learn. Try {fix}.")


def _cache_features(run: PrmRun, budget: int, progress: ProgressCallback) -> None:
    dataset = run.dataset()
    dataset.store.open(budget, {tree.key for tree in run.texts})
    dataset.store.fill(run.texts, dataset.extractor, progress)


def _counts(records: list[ProblemRecord], texts: list[StepTree]) -> dict[str, float]:
    return {
        "labelled_steps": sum(len(text.labels) for text in texts),
        "solved": fmean(reply.score for record in records for reply in record.replies if not reply.given),
    }
