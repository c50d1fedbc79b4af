"""The kinds of `train` that make a whole model: `oracle`, and `denoiser` from scratch or from a causal model."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from outrider.cli.flags import DecoderFlags, SamplingFlags, given
from outrider.cli.progress import progress_bar
from outrider.cli.prompt_flags import PromptFlags
from outrider.platform.errors import InputError

_FROM_SCRATCH = {"set", "seed", "device", "threads", "tracking"}  # the flags that it reads


def train_denoiser(
    kind: str,
    out: Path,
    decoding: DecoderFlags,
    sampling: SamplingFlags,
    source: PromptFlags,
    concurrency: int | None,
    tracking: str | None,
    as_json: bool,
) -> None:
    flags = given(vars(decoding) | vars(sampling) | vars(source) | {"concurrency": concurrency, "tracking": tracking})
    if kind == "oracle":
        _refuse(set(flags), "train oracle takes only --out. Leave {} out.")
        _write_oracle(out, as_json)
        return
    if converting := bool(decoding.model or decoding.config):
        config = replace(decoding, set=None).resolve(max_batch=concurrency)
        prompts = source.for_training(sampling, config)
    else:
        _refuse(set(flags) - _FROM_SCRATCH, "{} is for converting a model. Name one with --model, or leave it out.")
        config = replace(decoding, model=str(out)).resolve()
    params = sampling.resolve()
    from transformers.utils.logging import disable_progress_bar  # after the checks that need no torch

    from outrider.tuning.denoiser import train
    from outrider.tuning.training.experiment import Experiment

    disable_progress_bar()  # it would draw over ours
    with progress_bar() as progress:
        if converting:
            experiment = Experiment(
                kind, config, prompts, params, source.raw, decoding.options, source.limit, tracking=tracking
            )
            outcome = train.convert(experiment, out, progress)
        else:
            outcome = train.train_from_scratch(config, out, params.seed or 0, tracking, progress)
    if as_json:
        print(json.dumps({"kind": kind} | asdict(outcome)))
        return
    print(f"Trained a denoiser for {outcome.steps:,} steps. On held-out prompts:")
    for name, value in outcome.metrics.items():
        if name.startswith("held_out/"):
            print(f"  {name.removeprefix('held_out/'):<24} {value:.3f}")
    print(f"Use it with --config {outcome.decoder_file}")


def _write_oracle(out: Path, as_json: bool) -> None:
    from outrider.tuning.denoiser.oracle import write_oracle

    path = Path(write_oracle(out.resolve())) / "decoder.yaml"
    print(json.dumps({"kind": "oracle", "decoder_file": str(path)}) if as_json else f"Use it with --config {path}")


def _refuse(flags: set[str], message: str) -> None:
    if flags:
        raise InputError(message.format("--" + min(flags).replace("_", "-")))
