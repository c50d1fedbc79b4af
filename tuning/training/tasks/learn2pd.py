"""Decoding a known reply again, by committing just the proposals that agree with it. A filter learns to do the same.

A whole fit: decode slowly, rehearse those replies, and teach the filter which proposals were final.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from outrider.actors.handle import LocalHandle
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.diffusion.basic_parts import BlockFeatureCommit, ProbabilityConfidence
from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Floats, Proposals
from outrider.pipelines.diffusion.loop import DiffusionLoop
from outrider.pipelines.diffusion.parts import DiffusionParts, Resample
from outrider.pipelines.diffusion.plan import CanvasOptions, DenoisingPlan, canvas_values
from outrider.pipelines.engine.actions import BatchedMethod
from outrider.pipelines.engine.core import EngineCore
from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.engine.request import ModelLimits, Request
from outrider.pipelines.engine.timeline import Timeline
from outrider.pipelines.registry.method import find_method
from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.backends.torch.threads import one_torch_thread
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.clock import Clock
from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import Mask
from outrider.platform.models.predictors.commit_filter import FILE_NAME, filter_bytes
from outrider.platform.sampling.sampler import derive_key
from outrider.platform.settings.schema import build, option
from outrider.platform.text.tokenizer import Tokenizer
from outrider.tuning.progress import ProgressCallback, no_progress
from outrider.tuning.training.data import TrainingText, append_text, num_held_out, read_texts
from outrider.tuning.training.experiment import Experiment, TrainingResult, shared_settings
from outrider.tuning.training.folder import export, open_training_folder
from outrider.tuning.training.trainer import Trainer, TrainingTask


class FilterExample(NamedTuple):
    """One round, with an entry for each position of its block."""

    features: Floats
    final: Mask  # whether the proposal was the reply's token
    asked: Mask  # whether there was a mask, inside the known reply


class HandBuiltDenoiser:
    """The engine over one model, under any recipe."""

    def __init__(self, config: DecoderConfig, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        model, timeline = load_model(checkpoint, plan_model(checkpoint, config, "target")), Timeline(False)
        self._cast = LoopContext(
            BatchedMethod(LocalHandle(model), "run"), (), model, checkpoint, config.prefill_chunk, timeline
        )
        self._room = ModelLimits(config.model_source, model.vocab_size, model.max_model_len, model.num_kv_slots)
        self._config, self._tokenizer = config, tokenizer

    def replies(self, recipe: DenoisingPlan, requests: Sequence[Request]) -> Iterator[tuple[int, list[int]]]:
        """Each as it ends, with its request's id."""
        schedule = DiffusionLoop(self._cast, recipe)
        engine = EngineCore(
            self._room, self._tokenizer, schedule, self._config.max_batch, self._config.prefill_chunk, Clock()
        )
        for request in requests:
            engine.submit(request)
        while engine.has_work:
            for piece in engine.step():
                if piece.error:
                    raise piece.error
                if piece.output:
                    yield piece.request, piece.output.token_ids


class TeacherForcedRecipe(DenoisingPlan):
    def __init__(self, options: CanvasOptions, checkpoint: Checkpoint, texts: Mapping[int, list[int]]) -> None:
        """`texts` has a prompt and its reply for each request's id."""
        super().__init__(options, checkpoint)
        self._texts, self.examples = texts, dict[int, list[FilterExample]]()

    def begin(
        self, request: Request, limit: int, window: int, end_ids: frozenset[int]
    ) -> tuple[Canvas, DiffusionParts]:
        canvas, parts = super().begin(request, limit, window, end_ids)
        text, known = self._texts[request.id], np.full(len(canvas), -1, np.int32)
        known[: len(text)] = text
        prompter = _Prompter(known)
        recorder = _Recorder(prompter, lessons := list[FilterExample]())
        self.examples[request.id], recorder.geometry = lessons, parts.blocks.geometry  # afresh, if it was preempted
        recorder.begin()
        return canvas, replace(parts, confidence=prompter, commit=recorder)


class _Prompter(ProbabilityConfidence):
    """Corrects every proposal, so that a round in which none was right still commits a token of the reply."""

    def __init__(self, known: np.ndarray) -> None:
        self._known = known

    def refine(self, canvas: Canvas, proposals: Proposals, frame: DecodeWindow, redraw: Resample) -> Proposals:
        tokens = self._known[proposals.positions]
        self.right, self.asked = proposals.tokens == tokens, tokens >= 0
        return proposals._replace(tokens=np.where(self.asked, tokens, proposals.tokens))


@dataclass
class _Recorder(BlockFeatureCommit):
    prompter: _Prompter
    lessons: list[FilterExample]

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        block = self.geometry.block(int(proposals.positions[0]))
        flags = np.zeros((2, self.geometry.block_size), bool)
        flags[:, proposals.positions - block.start] = self.prompter.right, self.prompter.asked
        self.lessons.append(FilterExample(self.features(block), *flags))
        return self.prompter.right


@dataclass(frozen=True)
class Options(CanvasOptions):
    steps: int = option(4000, "Of AdamW", low=1)
    batch: int = option(512, "Rounds in a step", low=1, high=1 << 20)
    learning_rate: float = option(3e-3, "Of AdamW", low=0, high=10)
    held_out: int = option(32, "Texts that are evaluated and not trained on; at most a fifth of all texts", low=1)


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
    config, seed = experiment.resolved_decoder(), experiment.params.seed or 0
    options = build(Options, canvas_values(config.options) | dict(experiment.options), "learn2pd training option")
    given = {key: value for key, value in canvas_values(asdict(options)).items() if value is not None}
    source = _checked(experiment, replace(config, method="plain", options=given))
    checkpoint, jobs = source.checkpoint, experiment.distinct_jobs(source)
    plain = DenoisingPlan(options, checkpoint)
    given["block_size"] = plain.block_size
    keys = sorted(jobs)  # as good as shuffled
    requests = [Request(id, *jobs[key], derive_key(seed, int(key, 16))) for id, key in enumerate(keys)]
    source.check_weights(with_draft=False)

    reading = ", ".join(f"{key}={value}" for key, value in sorted(given.items()))
    fingerprints = experiment.fingerprints("learn2pd", checkpoint) | {"options": reading}
    with open_training_folder(out, fingerprints, (experiment, checkpoint), is_tracked=False) as output:
        out = output.folder
        denoiser = HandBuiltDenoiser(config, checkpoint, source.tokenizer)
        texts = _slow_texts(denoiser, plain, dict(zip(keys, requests, strict=True)), out / "text.jsonl", progress)
        rehearsal = TeacherForcedRecipe(options, checkpoint, {id: text.tokens for id, text in enumerate(texts)})
        for done, _ in enumerate(denoiser.replies(rehearsal, requests), 1):
            progress("rehearsing the replies", done, len(requests))
        given |= {} if plain.spec.attention == "full" else {"blocks": "sequential"}
        with torch.random.fork_rng(devices=[]), one_torch_thread():
            rounds = [rehearsal.examples[id] for id in range(len(keys))]
            trainer = Trainer(FilterTask(options, rounds, seed, replace(config, options=given)))
            trainer.fit(lambda: progress("fitting the filter", trainer.step, options.steps))
        decoder_file = export(output, trainer.task.export, shared_settings(config))
    metrics = {name: value for name, value in trainer.metrics.items() if name.startswith("held_out/")}
    tokens = sum(len(text.reply) for text in texts)
    return TrainingResult("learn2pd", len(texts), tokens, options.steps, metrics, decoder_file, None)


def _checked(experiment: Experiment, config: DecoderConfig) -> Decoder:
    if config.draft or experiment.workers > 1 or experiment.tracking:
        raise InputError("train learn2pd takes no --draft, --workers or --tracking. Leave them out.")
    source = Decoder(config)
    if not source.checkpoint.denoiser_spec or source.checkpoint.denoiser_spec.infills:
        raise InputError(f"{config.model} is not a diffusion model that writes replies, so it has no use for a filter.")
    return source


def _slow_texts(
    denoiser: HandBuiltDenoiser,
    plain: DenoisingPlan,
    requests: dict[str, Request],
    path: Path,
    progress: ProgressCallback,
) -> list[TrainingText]:
    """Written past their end tokens, since a filter judges the padding too. Those on disk are kept."""
    texts, keys = {key: text for key, text in read_texts(path).items() if key in requests}, list(requests)
    missing = [replace(r, params=replace(r.params, ignore_eos=True)) for key, r in requests.items() if key not in texts]
    for id, reply in denoiser.replies(plain, missing):
        key, prompt = keys[id], requests[keys[id]].prompt
        texts[key] = TrainingText(key, prompt + reply, len(prompt))
        append_text(path, texts[key])
        progress("writing the training text", len(texts), len(keys))
    return [texts[key] for key in keys]


def _stacked(rounds: list[list[FilterExample]]) -> list[Tensor]:
    """Each field of the examples, as one tensor."""
    return [torch.from_numpy(np.stack(column)) for column in zip(*chain.from_iterable(rounds), strict=True)]
