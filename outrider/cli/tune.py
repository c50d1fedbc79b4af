"""`outrider tune`."""

import json
import logging
import shlex
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outrider.cli.console import progress_bar, result_locations
from outrider.cli.flags import DecoderFlags, LoadFlags, SamplingFlags, TrackingFlags, only_given, split_commas
from outrider.cli.prompt_flags import PromptFlags
from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.data.uris import join_address


def tune(
    out: Annotated[str, Option(metavar="DIR", help="The output folder or s3:// address. A sweep there is resumed.")],
    decoding: DecoderFlags,
    sampling: SamplingFlags,
    source: PromptFlags,
    load: LoadFlags,
    tracking: TrackingFlags,
    file: Annotated[
        Path | None, Argument(metavar="[SWEEP.yaml]", help="A sweep file, which flags override. Default: plan a sweep.")
    ] = None,
    minutes: Annotated[
        float | None,
        Option(help="The time limit of the whole run. Default: 10. With a sweep file, it limits only the search."),
    ] = None,
    max_kl: Annotated[
        float | None, Option(help="Also try 8-, 5- and 4-bit weights, within this mean KL divergence per token.")
    ] = None,
    quantized: Annotated[
        list[str] | None,
        Option(metavar="MODEL", help="A quantised copy of the model to try, such as a GGUF file. It needs --max-kl."),
    ] = None,
    peers: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="Other engines to measure: llama.cpp, openvino, transformers, or none. "
            "With --max-kl, the default is llama.cpp and openvino, if they are installed.",
        ),
    ] = None,
    trials: Annotated[int | None, Option(help="The total number of trials, including earlier runs.")] = None,
    repeats: Annotated[int | None, Option(help="Runs of each finalist on the holdout prompts.")] = None,
    workers: Annotated[int | None, Option(help="Trials that run at once. Default: one for each device.")] = None,
    profile: Annotated[Path | None, Option(metavar="FILE", help="Predict speeds for this profile's machine.")] = None,
    engine: Annotated[str | None, Option("--for", metavar="vllm", help="Search only what vLLM can run.")] = None,
    storage: Annotated[str | None, Option(metavar="URL", help="Also store the Optuna study in this database.")] = None,
    verbose: Annotated[bool, Option("--verbose", help="Also print the latency tables and the FLOPs.")] = False,
) -> None:
    """Find the fastest way to decode your prompts, and write it as a decoder file."""
    started = time.monotonic()
    if not (file or decoding.model or decoding.config):
        raise InputError("Name a model with --model, a decoder file with --config, or a sweep file.")
    from outrider.pipelines.diffusion.plan import canvas_values
    from outrider.platform.config import read_decoder_file
    from outrider.tuning.sweep.config import read_sweep

    overrides = vars(source) | vars(load) | vars(tracking) | {"sampling": sampling.given}
    overrides |= {"trials": trials, "minutes": minutes, "repeats": repeats, "workers": workers, "profile": profile}
    overrides |= {"engine": engine, "storage": storage, "methods": decoding.method and [decoding.method]}
    overrides |= {"max_kl": max_kl, "quantized": quantized or None}
    overrides["peers"] = None if peers is None else [] if peers == "none" else split_commas(peers)
    models = read_decoder_file(decoding.config) if decoding.config else {}
    if running := {key: models[key] for key in ("method", "options") if key in models}:
        overrides["current"] = running
    if isinstance(options := models.pop("options", None), dict):  # the sweep searches all but the canvas options
        models["options"] = canvas_values(options)
    given, layers = only_given(overrides), (models, decoding.overrides)
    sweep = read_sweep(file, given, *layers) if file else None
    from outrider.dashboards import terminal
    from outrider.dashboards.report.page import write_report
    from outrider.tuning.output import input_files
    from outrider.tuning.output.names import BEST
    from outrider.tuning.planning.run import plan_and_run_sweep
    from outrider.tuning.sweep import run

    _log_each_message_once()
    with progress_bar() as progress:
        if sweep:
            named = (sweep.settings.prompts, sweep.settings.trace_text, sweep.settings.profile)
            inputs = input_files(sweep.decoder, file, decoding.config, *named)
            results, destination = run.run_sweep(sweep, out, write_report, progress, inputs)
        else:
            inputs = [decoding.config] if decoding.config else []
            results, destination = plan_and_run_sweep(given, layers, out, write_report, progress, inputs, started)
    terminal.show_results(results, destination.out.address, verbose)
    terminal.show("\n".join(result_locations(destination)))
    if not results.best:
        raise OutriderError("Nothing met the constraints, so there is no best.yaml. See the report for the closest.")
    if results.vllm:
        print(f"vLLM:    --speculative-config {shlex.quote(json.dumps(results.vllm))}")
    best = shlex.quote(join_address(destination.out.address, BEST))
    print(f"Best:    {best}" if "://" in best else f'Run it:  outrider generate --config {best} "Why is the sky blue?"')


def _log_each_message_once() -> None:
    """A sweep loads its models many times, and would say so each time. Warnings are still repeated."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen or record.levelno > logging.INFO

    for handler in logging.getLogger("outrider").handlers:
        handler.addFilter(is_new)
