import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outrider.cli.flags import DecoderFlags, Json, SamplingFlags
from outrider.cli.progress import progress_bar
from outrider.cli.prompt_flags import PromptFlags
from outrider.cli.train_denoiser import train_denoiser
from outrider.cli.train_prm import train_prm
from outrider.platform.errors import InputError


def train(
    kind: Annotated[str, Argument(metavar="KIND", help="Such as spd, prm or denoiser. --set gives its options.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where results go. A run already there is carried on.")],
    decoding: DecoderFlags,
    sampling: SamplingFlags,
    source: PromptFlags,
    cache_gb: Annotated[float, Option(min=0, help="Disk for features. What does not fit is recomputed.")] = 20,
    workers: Annotated[int, Option(min=1, help="More than 1 share each batch, through Ray Train.")] = 1,
    concurrency: Annotated[int | None, Option(min=1, help="Replies that the target writes together.")] = None,
    tracking: Annotated[str | None, Option(metavar="URI", help="An MLflow address, in place of DIR/mlflow.db.")] = None,
    as_json: Json = False,
) -> None:
    """Train a module or a reward model on a model's own replies to your prompts. Or make a denoiser."""
    from outrider.tuning.output import check_training_out

    check_training_out(out, kind, decoding.config)
    if decoding.method:
        raise InputError("train takes a KIND, and no --method. Leave it out.")
    if kind in ("denoiser", "oracle", "prm") and workers > 1:
        raise InputError(f"train {kind} runs in one process. Leave --workers out.")
    if not cache_gb < 1e9:
        raise InputError(f"--cache-gb must be a number of gigabytes, not {cache_gb}.")
    if kind == "prm":
        train_prm(out, decoding, sampling, source, int(cache_gb * 1e9), concurrency, tracking, as_json)
        return
    if kind in ("denoiser", "oracle"):
        train_denoiser(kind, out, decoding, sampling, source, concurrency, tracking, as_json)
        return
    if not source.prompts:
        raise InputError("Name a file of prompts with --prompts. The model's replies to them are the training text.")
    config, params = replace(decoding, set=None).resolve(max_batch=concurrency), sampling.resolve()
    prompts = source.for_training(sampling, config)
    from transformers.utils.logging import disable_progress_bar  # after the checks that need no torch

    from outrider.tuning.choosing import CHOICES
    from outrider.tuning.choosing import train as choosing
    from outrider.tuning.learn2pd import train as filtering
    from outrider.tuning.training import train as training
    from outrider.tuning.training.experiment import Experiment

    disable_progress_bar()  # it would draw over ours
    experiment = Experiment(
        kind=kind,
        decoder=config,
        prompts=prompts,
        params=params,
        raw=source.raw,
        options=decoding.options,
        limit=source.limit,
        cache_bytes=int(cache_gb * 1e9),
        workers=workers,
        tracking=tracking,
    )
    trainer = filtering if kind == "learn2pd" else choosing if kind in CHOICES else training
    with progress_bar() as progress:
        outcome = trainer.train(experiment, out, progress)
    if as_json:
        print(json.dumps(asdict(outcome)))
        return
    steps = f" for {outcome.steps:,} steps" if outcome.steps else ""
    print(f"Trained {outcome.kind}{steps} on {outcome.tokens:,} tokens. On held-out replies:")
    for name, value in outcome.metrics.items():
        if name.startswith("held_out/"):
            print(f"  {name.removeprefix('held_out/'):<24} {value:.3f}")
    print(f"Use it with --config {outcome.decoder_file}")
