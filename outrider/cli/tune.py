import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outrider.cli.progress import progress_bar


def tune(
    file: Annotated[Path, Argument(metavar="SWEEP.yaml", help="The sweep file.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where results go. A sweep already there is carried on.")],
    prompts: Annotated[Path | None, Option(metavar="FILE", help="Replaces the sweep's prompt file.")] = None,
    tracking: Annotated[str | None, Option(metavar="URI", help="An MLflow address, in place of DIR/mlflow.db.")] = None,
) -> None:
    """Search for the fastest method and options, and write them as a decoder file."""
    from outrider.dashboards import figures, terminal
    from outrider.dashboards.report import sweep_report
    from outrider.tuning.sweep import run
    from outrider.tuning.sweep.file import read_sweep

    sweep = read_sweep(file, prompts)
    with progress_bar() as progress:
        outcome = run.tune(replace(sweep, tracking=tracking or sweep.tracking), out, sweep_report, progress)
    terminal.show_comparison(outcome.final)
    print(f"\n{figures.verdict(outcome.winner)}")
    print(f'Run it:  outrider generate --config {shlex.quote(str(out / "best.yaml"))} "Why is the sky blue?"')
    print(f"Report:  {out / 'report.html'}")
    if outcome.tracking and outcome.tracking.startswith("sqlite:"):
        print(f"Trials:  mlflow ui --backend-store-uri {shlex.quote(outcome.tracking)}")
