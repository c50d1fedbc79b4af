import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outrider.cli.console import progress_bar, result_locations
from outrider.cli.flags import DecoderFlags, LoadFlags, SamplingFlags, TrackingFlags, only_given
from outrider.cli.prompt_flags import PromptFlags
from outrider.platform.core.errors import OutriderError
from outrider.platform.data.uris import join_address


def tune(
    file: Annotated[Path, Argument(metavar="SWEEP.yaml", help="The sweep file. Flags override it.")],
    out: Annotated[str, Option(metavar="DIR", help="A folder, or an address such as s3://. A sweep there goes on.")],
    decoding: DecoderFlags,
    sampling: SamplingFlags,
    source: PromptFlags,
    load: LoadFlags,
    tracking: TrackingFlags,
    trials: Annotated[int | None, Option(help="Trials in all.")] = None,
    minutes: Annotated[float | None, Option(help="Start no trial after searching for so long in all.")] = None,
    repeats: Annotated[int | None, Option(help="Runs of each finalist.")] = None,
    workers: Annotated[int | None, Option(help="Trials at once. By default, one for each device.")] = None,
    profile: Annotated[Path | None, Option(metavar="FILE", help="Predict for the machine of this profile.")] = None,
    engine: Annotated[str | None, Option("--for", metavar="vllm", help="Search only what vLLM can run.")] = None,
    storage: Annotated[str | None, Option(metavar="URL", help="A database that gets the Optuna study too.")] = None,
) -> None:
    """Search for the fastest method and options, and write them as a decoder file."""
    from outrider.pipelines.diffusion.plan import canvas_values
    from outrider.platform.config import read_decoder_file
    from outrider.tuning.sweep.config import read_sweep

    overrides = vars(source) | vars(load) | vars(tracking) | {"sampling": only_given(vars(sampling))}
    overrides |= {"trials": trials, "minutes": minutes, "repeats": repeats, "workers": workers, "profile": profile}
    overrides |= {"engine": engine, "storage": storage, "methods": decoding.method and [decoding.method]}
    models = read_decoder_file(decoding.config) if decoding.config else {}
    if isinstance(options := models.pop("options", None), dict):  # the others are what the sweep is to find
        models["options"] = canvas_values(options)
    sweep = read_sweep(file, only_given(overrides), models, decoding.overrides)
    from outrider.dashboards import terminal
    from outrider.dashboards.report.page import write_report
    from outrider.tuning.output import input_files
    from outrider.tuning.output.names import BEST
    from outrider.tuning.sweep import run

    named = (sweep.settings.prompts, sweep.settings.trace_text, sweep.settings.profile)
    inputs = input_files(sweep.decoder, file, decoding.config, *named)
    with progress_bar() as progress:
        results, destination = run.run_sweep(sweep, out, write_report, progress, inputs)
    terminal.show_comparison(results.final)
    terminal.show("\n".join([*results.advice, *result_locations(destination)]))
    if not results.best:
        raise OutriderError("Nothing met the constraints, so there is no best.yaml. The report has the nearest.")
    if results.vllm:
        print(f"vLLM:    --speculative-config {shlex.quote(json.dumps(results.vllm))}")
    best = shlex.quote(join_address(destination.out.address, BEST))
    print(f"Best:    {best}" if "://" in best else f'Run it:  outrider generate --config {best} "Why is the sky blue?"')
