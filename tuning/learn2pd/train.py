"""A whole fit: decode slowly, rehearse those replies, and teach the filter which proposals were final."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.diffusion.recipe import CanvasOptions, Recipe, canvas_values
from outrider.pipelines.methods.learn2pd import Learned
from outrider.pipelines.sequence import Request
from outrider.platform.backends.threads import one_torch_thread
from outrider.platform.config import DecoderConfig, anchored
from outrider.platform.errors import InputError
from outrider.platform.files import write_atomically
from outrider.platform.models.commit_filter import FILE_NAME, filter_bytes
from outrider.platform.sampling import derive
from outrider.platform.schema import build, option
from outrider.tuning.learn2pd.rehearsal import Denoiser, Lesson, Rehearsal
from outrider.tuning.measure import Progress, no_progress
from outrider.tuning.training.example import Text
from outrider.tuning.training.experiment import Experiment
from outrider.tuning.training.folder import export, open_training_folder
from outrider.tuning.training.texts import append_text, read_texts
from outrider.tuning.training.train import Outcome, distinct_jobs, shared_settings


@dataclass(frozen=True)
class Options(CanvasOptions):
    steps: int = option(4000, "Of AdamW", low=1)
    batch: int = option(512, "Rounds in a step", low=1, high=1 << 20)
    learning_rate: float = option(3e-3, "Of AdamW", low=0, high=10)
    held_out: int = option(32, "Texts that are scored and not trained on; at most a fifth of them all", low=1)


def train(experiment: Experiment, out: Path, progress: Progress = no_progress) -> Outcome:
    config, out = replace(experiment.decoder, **anchored(shared_settings(experiment.decoder), Path())), out.resolve()
    options = build(Options, canvas_values(config.options) | dict(experiment.options), "learn2pd training option")
    given = {key: value for key, value in canvas_values(asdict(options)).items() if value is not None}
    source = _checked(experiment, replace(config, method="plain", options=given))
    checkpoint, jobs, seed = source.checkpoint, distinct_jobs(experiment, source), experiment.params.seed or 0
    plain = Recipe(options, checkpoint)
    given["block_size"] = plain.block_size
    keys = sorted(jobs)  # as good as shuffled
    requests = [Request(id, *jobs[key], derive(seed, int(key, 16))) for id, key in enumerate(keys)]
    source.check_weights(with_draft=False)

    reading = ", ".join(f"{key}={value}" for key, value in sorted(given.items()))
    fingerprints = experiment.fingerprints("learn2pd", checkpoint) | {"options": reading}
    with open_training_folder(out, fingerprints, (experiment, checkpoint), is_tracked=False) as output:
        out = output.folder
        denoiser = Denoiser(config, checkpoint, source.tokenizer)
        texts = _slow_texts(denoiser, plain, dict(zip(keys, requests, strict=True)), out / "text.jsonl", progress)
        rehearsal = Rehearsal(options, checkpoint, {id: text.tokens for id, text in enumerate(texts)})
        for done, _ in enumerate(denoiser.replies(rehearsal, requests), 1):
            progress("rehearsing the replies", done, len(requests))
        lessons, held = [rehearsal.lessons[id] for id in range(len(keys))], min(options.held_out, len(keys) // 5) or 1
        network = fit([each for own in lessons[held:] for each in own], options, seed, progress)
        metrics = scores(network, [each for own in lessons[:held] for each in own])
        given |= {} if plain.reading.attention == "full" else {"blocks": "sequential"}
        decoder_file = export(output, partial(_write_filter, network, config.model, given), shared_settings(config))
    tokens = sum(len(text.reply) for text in texts)
    return Outcome("learn2pd", len(texts), tokens, options.steps, metrics, decoder_file, None)


def fit(lessons: list[Lesson], options: Options, seed: int, progress: Progress = no_progress) -> nn.Module:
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


def scores(network: nn.Module, lessons: list[Lesson]) -> dict[str, float]:
    """At the default bar. `final_share` is the precision of committing everything."""
    features, final, asked = _stacked(lessons)
    passed, final = (network(features).sigmoid() > Learned.filter_threshold)[asked], final[asked]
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
    if not source.checkpoint.denoising or source.checkpoint.denoising.infills:
        raise InputError(f"{config.model} is not a diffusion model that writes replies, so it has no use for a filter.")
    return source


def _slow_texts(
    denoiser: Denoiser, plain: Recipe, requests: dict[str, Request], path: Path, progress: Progress
) -> list[Text]:
    """Written past their end tokens, since a filter judges the padding too. Those on disk are kept."""
    texts, keys = {key: text for key, text in read_texts(path).items() if key in requests}, list(requests)
    missing = [replace(r, params=replace(r.params, ignore_eos=True)) for key, r in requests.items() if key not in texts]
    for id, reply in denoiser.replies(plain, missing):
        key, prompt = keys[id], requests[keys[id]].prompt
        texts[key] = Text(key, prompt + reply, len(prompt))
        append_text(path, texts[key])
        progress("writing the training text", len(texts), len(keys))
    return [texts[key] for key in keys]


def _stacked(lessons: list[Lesson]) -> list[Tensor]:
    return [torch.from_numpy(np.stack(column)) for column in zip(*lessons, strict=True)]


def _write_filter(network: nn.Module, model: str, options: dict[str, object], out: Path) -> dict[str, object]:
    weights = {key: own.numpy() for key, own in network.state_dict().items()}
    write_atomically(out / FILE_NAME, filter_bytes(weights, model))
    return {"method": "learn2pd", "options": options | {"filter": str(out)}}
