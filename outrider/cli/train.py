"""`outrider train`, which checks the flags of each kind of training and prints the result."""

import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outrider.cli.console import progress_bar
from outrider.cli.flags import DecoderFlags, Json, SamplingFlags, only_given
from outrider.cli.prompt_flags import PromptFlags
from outrider.platform.core.errors import InputError


def train(
    kind: Annotated[str, Argument(metavar="KIND", help="What to train, such as eagle3, prm or denoiser.")],
    out: Annotated[Path, Option(metavar="DIR", help="The output folder. A run that is already there is resumed.")],
    decoding: DecoderFlags,
    sampling: SamplingFlags,
    source: PromptFlags,
    cache_gb: Annotated[float, Option(min=0, help="Disk for hidden states. The rest are recomputed.")] = 20,
    workers: Annotated[int, Option(min=1, help="Ray Train workers that share each batch.")] = 1,
    concurrency: Annotated[int | None, Option(min=1, help="Replies that the target generates at once.")] = None,
    tracking: Annotated[str | None, Option(metavar="URI", help="An MLflow address, in place of DIR/mlflow.db.")] = None,
    as_json: Json = False,
) -> None:
    """Train a drafter or a reward model on a model's own replies to your prompts, or make a denoiser."""
    _check_out(out, kind, decoding.config)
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
    # These imports load torch, so they come after the checks that need none.
    from outrider.tuning.training import train as feature_training
    from outrider.tuning.training.experiment import Experiment
    from outrider.tuning.training.tasks import learn2pd
    from outrider.tuning.training.tasks.calibration import train as calibration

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
    module = learn2pd if kind == "learn2pd" else calibration if kind in calibration.CALIBRATIONS else feature_training
    with _training_progress() as progress:
        result = module.train(experiment, out, progress)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    steps = f" for {result.steps:,} steps" if result.steps else ""
    print(f"Trained {result.kind}{steps} on {result.tokens:,} tokens. On held-out replies:")
    _print_held_out(result.metrics, result.decoder_file)


_FROM_SCRATCH = {"set", "seed", "device", "threads", "tracking"}  # the flags that training from scratch reads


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
    flags = only_given(
        vars(decoding) | vars(sampling) | vars(source) | {"concurrency": concurrency, "tracking": tracking}
    )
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
    # These imports load torch, so they come after the checks that need none.
    from outrider.tuning.training.experiment import Experiment
    from outrider.tuning.training.tasks.denoiser import train

    with _training_progress() as progress:
        if converting:
            experiment = Experiment(
                kind, config, prompts, params, source.raw, decoding.options, source.limit, tracking=tracking
            )
            result = train.convert(experiment, out, progress)
        else:
            result = train.train_from_scratch(config, out, params.seed or 0, tracking, progress)
    if as_json:
        print(json.dumps({"kind": kind} | asdict(result)))
        return
    print(f"Trained a denoiser for {result.steps:,} steps. On held-out prompts:")
    _print_held_out(result.metrics, result.decoder_file)


def _write_oracle(out: Path, as_json: bool) -> None:
    from outrider.tuning.denoiser.oracle import write_oracle

    path = Path(write_oracle(out.resolve())) / "decoder.yaml"
    print(json.dumps({"kind": "oracle", "decoder_file": str(path)}) if as_json else f"Use it with --config {path}")


def _check_out(out: Path, kind: str, config: Path | None) -> None:
    """Refuses an --out that is not a local folder, or whose decoder file is the command's own --config."""
    from outrider.platform.data.uris import check_local, local_path
    from outrider.tuning.output.names import CALIBRATION_FILES, DECODER

    check_local(out, "--out")
    decoder_file = local_path(out) / (CALIBRATION_FILES[kind][0] if kind in CALIBRATION_FILES else DECODER)
    if config and os.path.realpath(config) == os.path.realpath(decoder_file):
        raise InputError(f"This command both uses {config} and would replace it. Give another --out.")


def _training_progress() -> AbstractContextManager[Callable[[str, int, int], None]]:
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()  # transformers' bar would draw over ours
    return progress_bar()


def _print_held_out(metrics: dict[str, float], decoder_file: str) -> None:
    for name, value in metrics.items():
        if name.startswith("held_out/"):
            print(f"  {name.removeprefix('held_out/'):<24} {value:.3f}")
    print(f"Use it with --config {decoder_file}")


def _refuse(flags: set[str], message: str) -> None:
    if flags:
        raise InputError(message.format("--" + min(flags).replace("_", "-")))


_TEMPERATURE = 0.8  # the default of `train prm`, whose rollouts must differ
_PROBLEMS, _LIMIT, _MAX_TOKENS = 10_000, 500, 64  # of the word problems that are used without --prompts


def train_prm(
    out: Path,
    decoding: DecoderFlags,
    sampling: SamplingFlags,
    source: PromptFlags,
    cache_bytes: int,
    concurrency: int | None,
    tracking: str | None,
    as_json: bool,
) -> None:
    from outrider.tuning.training.tasks.prm.word_problems import SEPARATOR, word_problems

    config, options, limit = replace(decoding, set=None).resolve(max_batch=concurrency), decoding.options, source.limit
    if source.prompts:
        params = sampling.resolve(temperature=_TEMPERATURE)
        prompts = source.for_training(sampling, config)
    elif source.raw or source.column or source.encoding or source.skip_bad_rows:
        raise InputError(
            "--raw, --column, --encoding and --skip-bad-rows are for a prompt file. "
            "Name one with --prompts, or leave them out."
        )
    else:
        params = sampling.resolve(temperature=_TEMPERATURE, max_tokens=_MAX_TOKENS)
        prompts, limit, options = word_problems("train", _PROBLEMS), limit or _LIMIT, {"separator": SEPARATOR} | options
    # These imports load torch, so they come after the checks that need none.
    from outrider.tuning.training.experiment import Experiment
    from outrider.tuning.training.tasks.prm.train import train

    experiment = Experiment("prm", config, prompts, params, source.raw, options, limit, cache_bytes, tracking=tracking)
    with _training_progress() as progress:
        result = train(experiment, out, progress)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    metrics, auc = result.metrics, result.metrics.get("held_out/auc")
    print(f"The model solved {metrics['solved']:.0%} of its tries at {result.texts:,} problems.")
    print(f"Rollouts labelled {metrics['labelled_steps']:,} steps. On held-out problems:")
    print(f"  loss  {metrics['held_out/loss']:.3f}")
    print("  auc   none, since it takes both good and bad steps" if auc is None else f"  auc   {auc:.3f}")
    print(f"Use it with --config {result.decoder_file}")
