import json
import math
import secrets
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, echo

from outrider.cli.flags import DecoderFlags, Json, LoadFlags, SamplingFlags, TrackingFlags, listed, pairs
from outrider.cli.outcome import kept_at
from outrider.cli.progress import progress_bar
from outrider.cli.prompt_flags import PromptFlags
from outrider.platform.errors import InputError

if TYPE_CHECKING:
    from outrider.platform.config import DecoderConfig
    from outrider.tuning.comparison import Comparison
    from outrider.tuning.measure import Setup
    from outrider.tuning.output import Output

METHODS_HELP = "Methods to compare, each with any options of its own. By default, the decoder's method."


def bench(
    decoding: DecoderFlags,
    sampling: SamplingFlags,
    source: PromptFlags,
    load: LoadFlags,
    tracking: TrackingFlags,
    methods: Annotated[str | None, Option(metavar="A,B:KEY=VALUE", help=METHODS_HELP)] = None,
    peers: Annotated[str, Option(metavar="A,B", help="Other engines: transformers, llama.cpp.")] = "",
    endpoint: Annotated[str | None, Option(metavar="URL", help="Also measure this OpenAI-compatible server.")] = None,
    endpoint_model: Annotated[str | None, Option(metavar="NAME", help="Its model, if it serves several.")] = None,
    repeats: Annotated[int, Option(min=1, max=1000, help="Runs over the prompts, each from scratch.")] = 2,
    scorer: Annotated[
        str | None,
        Option(metavar="NAME", help="exact, number, task or FILE.py:FUNCTION. By default, as each row fits."),
    ] = None,
    max_score_loss: Annotated[
        float, Option(min=0, max=1, help="What a lossy method may lose in score, or else agreement, and still win.")
    ] = 0.01,
    timeline: Annotated[Path | None, Option(metavar="FILE", help="Write a trace for Perfetto or Chrome.")] = None,
    stand_in: Annotated[
        list[str] | None, Option(metavar="ROLE=MS", help="Predict: replay target or draft at so many ms a pass.")
    ] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="Keep the results, a report and an MLflow run.")] = None,
    as_json: Json = False,
) -> None:
    """Compare methods with plain decoding, and with other engines."""
    config = replace(decoding, set=None).resolve()
    prompts, params = source.resolve(sampling, built_in=8), sampling.resolve(max_tokens=128)
    if math.isnan(max_score_loss):
        raise InputError("--max-score-loss must be a number from 0 to 1.")
    if stand_in and (peers or endpoint):
        raise InputError("Other engines run real models, and cannot be compared with stand-ins. Drop one of the flags.")
    if (tracking.tracking or tracking.log_text) and not out:
        raise InputError("Results are saved before they are uploaded. Give --out too.")
    if endpoint_model and not endpoint:
        raise InputError("--endpoint-model goes with --endpoint.")
    from outrider.dashboards import terminal, trace
    from outrider.pipelines.decoder import Decoder
    from outrider.pipelines.fleet import Rigging
    from outrider.pipelines.method import find_method
    from outrider.tuning import bench, stand_ins
    from outrider.tuning.endpoint import Endpoint
    from outrider.tuning.keeping import check_bench_folder
    from outrider.tuning.load import Load
    from outrider.tuning.measure import BASELINE, Setup
    from outrider.tuning.output import OutputFile, input_files, open_output
    from outrider.tuning.scoring import Scoring
    from outrider.tuning.variants import split_methods

    inputs = input_files(config, decoding.config, source.prompts, source.trace_text, *decoding.options.values())
    timeline_file = OutputFile(timeline, "--timeline", "timeline", inputs) if timeline else None
    setups = bench.setups_for(
        split_methods(methods or config.method), decoding.options, Setup(config.method, config.options)
    )
    if stand_in and (guided := [name for name, setup in setups.items() if setup.is_guided]):
        raise InputError(f"{guided[0]} is only ever run for real, so it cannot be predicted. Drop --stand-in.")
    if stand_in and (foreign := [name for name, own in setups.items() if find_method(own.method).any_tokenizer]):
        raise InputError(f"{foreign[0]} drafts in other tokens than a recording holds. Drop --stand-in.")
    scoring, server = Scoring.named(scorer), Endpoint(endpoint, endpoint_model) if endpoint else None
    config = replace(config, method=BASELINE, options=setups[BASELINE].options)
    with ExitStack() as stack:
        check = partial(
            check_bench_folder, inputs=[*inputs, timeline] if timeline else inputs, tracking=tracking.tracking
        )
        output = stack.enter_context(open_output(out, check)) if out else None
        rigging = Rigging(traced=bool(timeline), sparing=bool(peers))
        with Decoder(config, rigging) as decoder, progress_bar() as progress:
            work = source.workload(prompts, decoder, params, Load(**vars(load)), scoring)
            if stand_in:
                seconds = stand_ins.check_times(pairs("--stand-in", stand_in), decoder)
                bench.check_setups(decoder, setups.values())
                progress("recording the real models", 0, 1)
                loaders = stand_ins.stand_ins(stand_ins.record_here(config, work.jobs), seconds)
                decoder.rigging = replace(decoder.rigging, loaders=loaders)
            comparison = bench.bench(
                decoder,
                setups,
                work,
                repeats=repeats,
                peers=listed(peers),
                endpoint=server,
                scoring=scoring,
                max_score_loss=max_score_loss,
                progress=progress,
            )
        if as_json:
            rows = [{"method": row.method} | asdict(row) for row in comparison.rows]
            print(json.dumps({"version": bench.FORMAT_VERSION, "rows": rows, "conditions": comparison.conditions}))
        else:
            terminal.show_comparison(comparison)
        if output:
            for line in _keep(output, comparison, config, setups, tracking):
                echo(line, err=as_json)
        if timeline_file:
            with timeline_file.replacing() as path:
                trace.write_trace(path, comparison.timelines)


def _keep(
    out: "Output", comparison: "Comparison", config: "DecoderConfig", setups: "dict[str, Setup]", flags: TrackingFlags
) -> list[str]:
    from outrider.dashboards.report import write_report
    from outrider.platform.models.revisions import pin_revisions
    from outrider.tuning.keeping import keeping, save_results
    from outrider.tuning.results import Basis, Results
    from outrider.tuning.standing import own_winner

    ours = own_winner(comparison).method
    basis: Basis = "predicted" if comparison.conditions["stand_ins"] else "measured"
    best = pin_revisions(setups[ours].of(config), with_draft="draft" in comparison.conditions["models"])
    results = Results(secrets.token_hex(8), "bench", "bench", comparison, basis, best.values())
    files = save_results(out, results, write_report, flags.log_text)  # before MLflow takes any of the disk
    with keeping(out, results.name, results.id, flags.tracking, flags.log_text) as keeper:
        keeper.tracker.conclude(results, write_report, files)
    return kept_at(keeper)
