"""The end of a bench or a sweep: its results go to files first, and only then to MLflow."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from outrider.platform.core.errors import InputError, OutriderError
from outrider.tuning.output import OutputFolder, names
from outrider.tuning.output.manifest import is_sweep_journal
from outrider.tuning.results import files
from outrider.tuning.results.schema import Results
from outrider.tuning.results.tracking import ResultTracker, check_store, local_store

WriteReport = Callable[[Results, Path, bool], list[str]]  # into a folder, with text or without. Returns the names


def check_bench_folder(out: OutputFolder, *, inputs: Iterable[Path], tracking: str | None) -> None:
    if is_sweep_journal(out.folder / names.JOURNAL):
        raise InputError(f"{out.address} holds a sweep, whose report this would replace. Give another --out.")
    out.check(names.RESULT_FILES["bench"], inputs)
    check_store(out, tracking)


def check_sweep_folder(out: OutputFolder, *, more: Iterable[str], inputs: Iterable[Path], tracking: str | None) -> None:
    """Refuses a folder that a sweep may not write to. `more` are the files that only some sweeps write."""
    if os.path.lexists(journal := out.folder / names.JOURNAL) and not is_sweep_journal(journal):
        raise out.conflict(names.JOURNAL)
    out.check([*names.RESULT_FILES["sweep"], *more], inputs)
    check_store(out, tracking)


def may_store_text(out: OutputFolder, log_text: bool) -> bool:
    """Whether prompts and replies may be written to the output. They leave this machine only with `log_text`."""
    return log_text or not out.is_remote


def save_results(
    out: OutputFolder,
    results: Results,
    write_report: WriteReport,
    log_text: bool,
    add: Callable[[Path], None] | None = None,
) -> list[str]:
    """Saves the results and their report as one set of files, with any that `add` writes into the same folder.

    Returns the names that `ResultTracker.conclude` may upload as they are, which is none if the text was left out.
    """
    with_text = may_store_text(out, log_text)
    with out.replacing([*names.RESULT_FILES["sweep"], names.VLLM], keep_previous=True) as staged:
        written = files.write_results(results if with_text else files.without_text(results), staged)
        written += write_report(results, staged, with_text)
        if add:
            add(staged)
    return written if with_text else []


@dataclass(frozen=True)
class ResultDestination:
    out: OutputFolder
    tracker: ResultTracker
    log_text: bool = False


@contextmanager
def open_tracking(
    out: OutputFolder, name: str, id: str, tracking: str | None, log_text: bool
) -> Iterator[ResultDestination]:
    """The folder's own MLflow store is published once it is closed. After a kill it is rebuilt from the trials."""
    try:
        with ResultTracker(tracking, out.folder, name, id, home=out.address, log_text=log_text) as tracker:
            yield ResultDestination(out, tracker, log_text)
    except BaseException:
        with suppress(OutriderError):
            out.upload(local_store.DATABASE, local_store.ARTIFACTS)
        raise
    out.upload(local_store.DATABASE, local_store.ARTIFACTS)
