"""Decoding a known reply again, by committing just the proposals that agree with it. A filter learns to do the same.

A whole fit: decode slowly, rehearse those replies, and teach the filter which proposals were final.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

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
from outrider.pipelines.diffusion.replicas import DenoiserReplica
from outrider.pipelines.engine.actions import BatchedMethod
from outrider.pipelines.engine.core import EngineCore
from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.engine.request import ModelLimits, Request
from outrider.pipelines.engine.timeline import Timeline
from outrider.pipelines.methods.diffusion.learn2pd import LearnedCommit
from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.backends.torch.threads import one_torch_thread
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig, resolve_paths
from outrider.platform.core.clock import Clock
from outrider.platform.core.errors import InputError
from outrider.platform.core.files import write_atomically
from outrider.platform.core.segments import Mask
from outrider.platform.models.predictors.commit_filter import FILE_NAME, filter_bytes
from outrider.platform.sampling.sampler import derive_key
from outrider.platform.settings.schema import build, option
from outrider.platform.text.tokenizer import Tokenizer
from outrider.tuning.progress import ProgressCallback, no_progress
from outrider.tuning.training.data import TrainingText, append_text, read_texts
from outrider.tuning.training.experiment import Experiment
from outrider.tuning.training.folder import export, open_training_folder
from outrider.tuning.training.train import TrainingResult, distinct_jobs, shared_settings


class FilterExample(NamedTuple):
    """One round, with an entry for each position of its block."""

    features: Floats
    final: Mask  # whether the proposal was the reply's token
    asked: Mask  # whether there was a mask, inside the known reply


class HandBuiltDenoiser:
    """The engine over one model, under any recipe."""

    def __init__(self, config: DecoderConfig, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        model, timeline = load_model(checkpoint, plan_model(checkpoint, config, "target")), Timeline(False)
        replicas = [LocalHandle(DenoiserReplica(model, timeline))]
        self._cast = LoopContext(
            BatchedMethod(LocalHandle(model), "run"), (), checkpoint, config.prefill_chunk, timeline, replicas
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
    held_out: int = option(32, "Texts that are scored and not trained on; at most a fifth of them all", low=1)


def train(experiment: Experiment, out: Path, progress: ProgressCallback = no_progress) -> TrainingResult:
    config, out = (
        replace(experiment.decoder, **resolve_paths(shared_settings(experiment.decoder), Path())),
        out.resolve(),
    )
    options = build(Options, canvas_values(config.options) | dict(experiment.options), "learn2pd training option")
    given = {key: value for key, value in canvas_values(asdict(options)).items() if value is not None}
    source = _checked(experiment, replace(config, method="plain", options=given))
    checkpoint, jobs, seed = source.checkpoint, distinct_jobs(experiment, source), experiment.params.seed or 0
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
        lessons, held = [rehearsal.examples[id] for id in range(len(keys))], min(options.held_out, len(keys) // 5) or 1
        network = fit([each for own in lessons[held:] for each in own], options, seed, progress)
        metrics = scores(network, [each for own in lessons[:held] for each in own])
        given |= {} if plain.spec.attention == "full" else {"blocks": "sequential"}
        decoder_file = export(output, partial(_write_filter, network, config.model, given), shared_settings(config))
    tokens = sum(len(text.reply) for text in texts)
    return TrainingResult("learn2pd", len(texts), tokens, options.steps, metrics, decoder_file, None)


def fit(
    lessons: list[FilterExample], options: Options, seed: int, progress: ProgressCallback = no_progress
) -> nn.Module:
    features, final, asked = _stacked(lessons)
    width = features.shape[1]
    with torch.random.fork_rng(devices=[]), one_torch_thread():
        torch.manual_seed(seed)
        network = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        optimiser = torch.optim.AdamW(network.parameters(), options.learning_rate)
        for step in range(1, options.steps + 1):
            rows = torch.randint(len(features), (options.batch,))
            optimiser.zero_grad()
            binary_cross_entropy_with_logits(
                network(features[rows]), final[rows].float(), asked[rows].float()
            ).backward()
            optimiser.step()
            progress("fitting the filter", step, options.steps)
    return network.requires_grad_(False)


def scores(network: nn.Module, lessons: list[FilterExample]) -> dict[str, float]:
    """At the default bar. `final_share` is the precision of committing everything."""
    features, final, asked = _stacked(lessons)
    passed, final = (network(features).sigmoid() > LearnedCommit.filter_threshold)[asked], final[asked]
    right = int((passed & final).sum())
    return {
        "held_out/precision": right / max(1, int(passed.sum())),
        "held_out/recall": right / max(1, int(final.sum())),
        "held_out/final_share": float(final.float().mean()),
    }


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


def _stacked(lessons: list[FilterExample]) -> list[Tensor]:
    return [torch.from_numpy(np.stack(column)) for column in zip(*lessons, strict=True)]


def _write_filter(network: nn.Module, model: str, options: dict[str, object], out: Path) -> dict[str, object]:
    weights = {key: own.numpy() for key, own in network.state_dict().items()}
    write_atomically(out / FILE_NAME, filter_bytes(weights, model))
    return {"method": "learn2pd", "options": options | {"filter": str(out)}}
