"""Progress on standard error: a bar in a terminal, and a line for each stage in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from outrider.dashboards.escaping import printable


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # It redraws seldom, because it shares the cores with what is being timed.
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=1, redirect_stdout=sys.stdout.isatty())
    task = bar.add_task("starting", total=None)

    def update(doing: str, done: int, total: int) -> None:
        doing = printable(doing)
        if not console.is_terminal and doing != bar.tasks[0].description:
            print(f"[{done}/{total}] {doing}", file=sys.stderr)
        bar.update(task, description=doing, completed=done, total=total)

    if console.is_terminal:
        with bar:
            yield update
    else:
        yield update
