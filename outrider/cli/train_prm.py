"""`train prm`, which samples by default, and without a prompt file learns from generated word problems."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from outrider.cli.flags import DecoderFlags, SamplingFlags
from outrider.cli.progress import progress_bar
from outrider.cli.prompt_flags import PromptFlags
from outrider.platform.errors import InputError

_TEMPERATURE = 0.8
_PROBLEMS, _LIMIT, _MAX_TOKENS = 10_000, 500, 64  # of the generated problems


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
    from outrider.tuning.prm.problems import SEPARATOR, word_problems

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
    from transformers.utils.logging import disable_progress_bar  # after the checks that need no torch

    from outrider.tuning.prm.train import train
    from outrider.tuning.training.experiment import Experiment

    disable_progress_bar()  # it would draw over ours
    experiment = Experiment("prm", config, prompts, params, source.raw, options, limit, cache_bytes, tracking=tracking)
    with progress_bar() as progress:
        outcome = train(experiment, out, progress)
    if as_json:
        print(json.dumps(asdict(outcome)))
        return
    metrics, auc = outcome.metrics, outcome.metrics.get("held_out/auc")
    print(f"The model solved {metrics['solved']:.0%} of its tries at {outcome.texts:,} problems.")
    print(f"Rollouts labelled {metrics['labelled_steps']:,} steps. On held-out problems:")
    print(f"  loss  {metrics['held_out/loss']:.3f}")
    print("  auc   none, since it takes both good and bad steps" if auc is None else f"  auc   {auc:.3f}")
    print(f"Use it with --config {outcome.decoder_file}")
