"""What several commands print: progress, and the locations of their results."""

import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from outrider.dashboards.escaping import printable
from outrider.platform.data.uris import is_remote, join_address

if TYPE_CHECKING:
    from outrider.tuning.results.saving import ResultDestination


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a progress callback that writes to standard error: a bar in a terminal, or else a line for each stage."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # The bar is redrawn seldom, because it shares the cores with the code that is being timed.
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=1, redirect_stdout=sys.stdout.isatty())
    task = bar.add_task("starting", total=None)

    def update(description: str, done: int, total: int) -> None:
        description = printable(description)
        if not console.is_terminal and description != bar.tasks[0].description:
            print(f"[{done}/{total}] {description}", file=sys.stderr)
        bar.update(task, description=description, completed=done, total=total)

    if console.is_terminal:
        with bar:
            yield update
    else:
        yield update


def result_locations(destination: "ResultDestination") -> list[str]:
    """Lines that say where a bench or a sweep has left its report and its MLflow runs."""
    address, tracking = destination.out.address, destination.tracker.address
    lines = [f"Report:  {join_address(address, 'report.html')}"]
    if destination.out.is_remote and not destination.log_text:
        lines.append("Prompts and replies were left out of the upload. --log-text includes them.")
    if tracking and not tracking.startswith("sqlite:"):
        lines.append(f"MLflow:  {tracking}")
    elif tracking and not is_remote(address):
        lines.append(f"MLflow:  mlflow ui --backend-store-uri {shlex.quote(tracking)}")
    return lines
