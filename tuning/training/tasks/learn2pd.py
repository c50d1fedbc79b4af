"""Trains Learn2PD's commit filter.

The denoiser first decodes each prompt plainly. It then decodes the prompt again with teacher forcing, committing just
the proposals that agree with the first reply. The filter learns to tell those proposals from the others.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.diffusion.basic_parts import BlockFeatureCommit, ProbabilityConfidence
from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Floats, Proposals
from outrider.pipelines.diffusion.loop import DiffusionLoop
from outrider.pipelines.diffusion.parts import DiffusionParts, Resample
from outrider.pipelines.diffusion.plan import CanvasOptions, DenoisingPlan, canvas_values
from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.request import Request
from outrider.pipelines.registry.method import find_method
from outrider.pipelines.workers.executor import ExecutorOverrides
from outrider.platform.backends.torch.threads import one_torch_thread
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import Mask
from outrider.platform.models.predictors.commit_filter import FILE_NAME, filter_bytes
from outrider.platform.settings.schema import build, option
from outrider.tuning.progress import ProgressCallback, no_progress
from outrider.tuning.training.data import TrainingText, load_or_generate_texts, num_held_out, prompt_key, run_jobs
from outrider.tuning.training.experiment import Experiment, TrainingResult, shared_settings
from outrider.tuning.training.folder import export, open_training_folder
from outrider.tuning.training.trainer import Trainer, TrainingTask


@dataclass(frozen=True)
class Options(CanvasOptions):
    """The options of `outrider train learn2pd`."""

    steps: int = option(4000, "Updates of the weights", low=1)
    batch: int = option(512, "Rounds in a step", low=1, high=1 << 20)
    learning_rate: float = option(3e-3, "AdamW's learning rate, which is constant", low=0, high=10)
    held_out: int = option(32, "Texts that are evaluated and not trained on; at most a fifth of all texts", low=1)


class FilterExample(NamedTuple):
    """One round of teacher-forced decoding, with an entry for each position of its block."""

    features: Floats
    is_final: Mask  # whether the proposal was the known reply's token
    is_counted: Mask  # whether the position was masked, and lies inside the known reply


class TeacherForcedPlan(DenoisingPlan):
    """Decodes a prompt that is in `texts` with teacher forcing, and records its rounds. Others are decoded plainly."""

    def __init__(self, options: CanvasOptions, checkpoint: Checkpoint) -> None:
        super().__init__(options, checkpoint)
        self.texts: dict[str, TrainingText] = {}  # by key
        self.examples: dict[str, list[FilterExample]] = {}

    def begin(
        self, request: Request, max_length: int, max_model_len: int, eos_token_ids: frozenset[int]
    ) -> tuple[Canvas, DiffusionParts]:
        canvas, parts = super().begin(request, max_length, max_model_len, eos_token_ids)
        if not (text := self.texts.get(prompt_key(request.prompt, request.params.max_tokens))):
            return canvas, parts
        known = np.full(len(canvas), -1, np.int32)
        known[: len(text.tokens)] = text.tokens
        commit = _RecordingCommit(forcing := _TeacherForcing(known), [])
        self.examples[text.key] = commit.examples  # which replaces those from before a preemption
        commit.geometry = parts.blocks.geometry
        commit.begin()
        return canvas, replace(parts, confidence=forcing, commit=commit)


class _TeacherForcing(ProbabilityConfidence):
    """Corrects every proposal, so that a round in which none was right still commits a token of the known reply."""

    def __init__(self, known: np.ndarray) -> None:
        self._known = known

    def refine(self, canvas: Canvas, proposals: Proposals, window: DecodeWindow, resample: Resample) -> Proposals:
        tokens = self._known[proposals.positions]
        self.is_final, self.is_counted = proposals.tokens == tokens, tokens >= 0
        return proposals._replace(tokens=np.where(self.is_counted, tokens, proposals.tokens))


@dataclass
class _RecordingCommit(BlockFeatureCommit):
    """Commits the proposals that were right, and records an example for each round."""

    forcing: _TeacherForcing
    examples: list[FilterExample]

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        block = self.geometry.block(int(proposals.positions[0]))
        flags = np.zeros((2, self.geometry.block_size), bool)
        flags[:, proposals.positions - block.start] = self.forcing.is_final, self.forcing.is_counted
        self.examples.append(FilterExample(self.features(block), *flags))
        return self.forcing.is_final


def open_denoiser(config: DecoderConfig, options: CanvasOptions) -> tuple[Decoder, TeacherForcedPlan]:
    """Returns a decoder, and the plan by which its engine decodes."""
    decoder = Decoder(config, ExecutorOverrides(decode_loop=lambda context: DiffusionLoop(context, plan)))
    if not decoder.checkpoint.denoiser_spec or decoder.checkpoint.denoiser_spec.infills:
        raise InputError(f"{config.model} is not a diffusion model that writes replies, so it has no use for a filter.")
    plan = TeacherForcedPlan(options, decoder.checkpoint)
    return decoder, plan


class FilterTask(TrainingTask):
    """Fits the filter, two square layers, to say which proposals of a round were final.

    It samples its batches from one stream of torch's generator, so it keeps no checkpoint and always starts afresh.
    """

    max_grad_norm = None

    def __init__(self, options: Options, rounds: list[list[FilterExample]], seed: int, decoder: DecoderConfig) -> None:
        """`rounds` has the examples of each text. `decoder` has the model and the options that the export records."""
        self._options, self._decoder, held_out = options, decoder, num_held_out(options.held_out, len(rounds))
        self._held_out, self._examples = _stacked(rounds[:held_out]), _stacked(rounds[held_out:])
        self.num_steps = self.eval_interval = options.steps
        width = self._examples[0].shape[1]
        torch.manual_seed(seed)
        self.module = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.optimizers = [torch.optim.AdamW(self.module.parameters(), options.learning_rate)]

    def learning_rate(self, step: int) -> float:
        return self._options.learning_rate

    def compute_gradients(self, step: int) -> float:
        rows = torch.randint(len(self._examples[0]), (self._options.batch,))
        features, is_final, is_counted = (column[rows] for column in self._examples)
        self.optimizers[0].zero_grad()
        loss = binary_cross_entropy_with_logits(self.module(features), is_final.float(), is_counted.float())
        loss.backward()
        return loss.item()

    def evaluate(self) -> dict[str, float]:
        """Uses the method's default threshold. `final_share` is the precision of committing every proposal."""
        features, is_final, is_counted = self._held_out
        threshold = find_method("learn2pd").configure({}).filter_threshold
        passed, is_final = (self.module(features).sigmoid() > threshold)[is_counted], is_final[is_counted]
        right = int((passed & is_final).sum())
        return {
            "precision": right / max(1, int(passed.sum())),
            "recall": right / max(1, int(is_final.sum())),
            "final_share": float(is_final.float().mean()),
        }

    def export(self, out: Path) -> dict[str, Any]:
        weights = {name: tensor.numpy() for name, tensor in self.module.state_dict().items()}
        (out / FILE_NAME).write_bytes(filter_bytes(weights, self._decoder.model))
        return {"method": "learn2pd", "options": {**self._decoder.options, "filter": str(out)}}


def train(experiment: Experiment, out: Path, progress: ProgressCallback = no_progress) -> TrainingResult:
    config = experiment.resolved_decoder()
    options = build(Options, canvas_values(config.options) | dict(experiment.options), "learn2pd training option")
    if config.draft or experiment.workers > 1 or experiment.tracking:
        raise InputError("train learn2pd takes no --draft, --workers or --tracking. Leave them out.")
    canvas = {key: value for key, value in canvas_values(asdict(options)).items() if value is not None}
    decoder, plan = open_denoiser(replace(config, method="plain", options=dict(canvas)), options)
    jobs, canvas["block_size"] = experiment.distinct_jobs(decoder), plan.block_size
    decoder.check_weights(with_draft=False)

    def generate(missing: dict[str, Job]) -> Iterator[TrainingText]:
        """The replies go on past their end tokens, since the filter judges the padding too."""
        padded = {key: (prompt, replace(params, ignore_eos=True)) for key, (prompt, params) in missing.items()}
        return (text for text, _ in run_jobs(decoder, padded))

    fingerprints = experiment.fingerprints("learn2pd", decoder.checkpoint)
    fingerprints["options"] = ", ".join(f"{key}={value}" for key, value in sorted(canvas.items()))
    with open_training_folder(out, fingerprints, (experiment, decoder.checkpoint), is_tracked=False) as output:
        with decoder:
            texts = load_or_generate_texts(output.folder, jobs, generate, progress)
            plan.texts = {text.key: text for text in texts}
            for done, _ in enumerate(run_jobs(decoder, jobs), 1):
                progress("decoding with teacher forcing", done, len(jobs))
        canvas |= {} if plan.spec.attention == "full" else {"blocks": "sequential"}
        with torch.random.fork_rng(devices=[]), one_torch_thread():
            rounds, seed = [plan.examples[text.key] for text in texts], experiment.params.seed or 0
            trainer = Trainer(FilterTask(options, rounds, seed, replace(config, options=canvas)))
            trainer.fit(lambda: progress("fitting the filter", trainer.step, options.steps))
        decoder_file = export(output, trainer.task.export, shared_settings(config))
    metrics = {name: value for name, value in trainer.metrics.items() if name.startswith("held_out/")}
    tokens = sum(len(text.reply) for text in texts)
    return TrainingResult("learn2pd", len(texts), tokens, options.steps, metrics, decoder_file, None)


def _stacked(rounds: list[list[FilterExample]]) -> list[Tensor]:
    """Each field of the examples, as one tensor."""
    return [torch.from_numpy(np.stack(column)) for column in zip(*chain.from_iterable(rounds), strict=True)]
