"""A bench or a sweep in MLflow, written from a thread of its own so that no server holds the work up."""

import logging
import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from outrider.platform.addresses import is_remote
from outrider.tuning import saved
from outrider.tuning.output.names import BEST
from outrider.tuning.results import Results, Trial
from outrider.tuning.tracking import local
from outrider.tuning.tracking.courier import Courier
from outrider.tuning.tracking.entries import Entry, experiment_tags, method_entry, parent_entry, trial_entry
from outrider.tuning.tracking.runs import Runs
from outrider.tuning.tracking.store import Store, chosen_address, explain, import_mlflow
from outrider.tuning.tracking.traces import log_traces

log = logging.getLogger(__name__)

WriteReport = Callable[[Results, Path, bool], list[str]]  # into a folder, with text or without. Returns the names

_TRIAL_S, _PARTING_S = 0.1, 3.0


class Tracker:
    def __init__(
        self,
        address: str | None,
        folder: Path,
        name: str,
        id: str,
        *,
        home: str = "",
        log_text: bool = False,
        patience: float | None = 60,
    ) -> None:
        """Without an address, here or in MLFLOW_TRACKING_URI, the store is in `folder`.

        `home` is where the user will find the results, if `folder` is only a working copy. Without `log_text`, prompts
        and replies go only to a store in `folder` that stays on this machine. `patience` is how many seconds
        `conclude` waits for any other store.
        """
        self._address, self._folder, self._name, self._id = chosen_address(address, folder), folder, name, id
        self._is_local = local.is_in(self._address, folder)
        self._home, self._patience = home or str(folder), None if self._is_local else patience
        self._runs: Runs | None = None
        self._courier: Courier
        self._log_text, self._with_text = log_text, log_text or (self._is_local and not is_remote(home))
        self._failed = self._warned = False

    @property
    def address(self) -> str | None:
        """Without its credentials. None if the store lacks something that it was to be given."""
        return None if self._failed else self._address if self._is_local else saved.without_credentials(self._address)

    def __enter__(self) -> Self:
        self._connect()
        self._courier.wait(None if self._is_local else _TRIAL_S)
        return self

    def trial(self, trial: Trial) -> None:
        """A store that keeps up is written before this returns, and so not while the next trial is being timed."""
        keeps_up = self._courier.idle
        self._add_trial(trial)
        self._courier.wait(_TRIAL_S if keeps_up else 0)

    def catch_up(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            self._add_trial(trial)
        self._send(Runs.close_strays)
        self._courier.wait(None if self._is_local else _TRIAL_S)

    def conclude(self, results: Results, write_report: WriteReport | None = None, files: Sequence[str] = ()) -> None:
        """`files` names the results and the report in the folder, if those were just written and hold the text.

        Otherwise, or if this store gets no text, both are written again for the upload.
        """
        if self._failed:  # the server may be back
            self._courier.stop()
            self._connect()
        results = results if self._with_text else saved.without_text(results)
        try:
            with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                self._send_figures(results)
                folder = self._folder if files and self._with_text else Path(scratch)
                names = files if folder == self._folder else self._write_artifacts(results, write_report, folder)
                self._send(lambda runs: runs.attach(folder, names))
                if results.kind == "sweep" and results.best and (self._folder / BEST).is_file():
                    self._send(lambda runs: runs.attach(self._folder, [BEST]))
                self._send(lambda runs: log_traces(runs.store, runs.parent, results.final.samples))
                self._wait(self._patience)
        except Exception as error:
            self._fail(error)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        status = "FINISHED" if kind is None else "FAILED" if issubclass(kind, Exception) else "KILLED"
        if not self._failed:
            self._wait(_PARTING_S if status == "KILLED" else self._patience)
        self._courier.stop()
        if runs := self._runs:  # even after a failure, so that the parent does not stay running
            self._courier = Courier(self._fail)
            self._courier.send(lambda: _close(runs, status))
            self._wait(_PARTING_S if self._failed or status == "KILLED" else self._patience)
            self._courier.stop()

    def _connect(self) -> None:
        self._failed, self._courier = False, Courier(self._fail)
        self._courier.send(import_mlflow)
        self._courier.wait(None)  # it takes seconds of a core, which would count against a trial
        self._courier.send(self._open)

    def _open(self) -> None:
        self._runs = Runs(Store(self._address, self._folder, self._name, experiment_tags()), self._name, self._id)

    def _send(self, write: Callable[[Runs], object]) -> None:
        if not self._failed:
            self._courier.send(lambda: self._runs and write(self._runs))

    def _add(self, entry: Entry) -> None:
        self._send(lambda runs: runs.add(entry))

    def _add_trial(self, trial: Trial) -> None:
        self._add(trial_entry(trial if self._with_text else saved.trial_without_text(trial)))

    def _send_figures(self, results: Results) -> None:
        self._send(lambda runs: runs.describe(parent_entry(results)))
        for row in results.final.rows if results.kind == "bench" else ():
            self._add(method_entry(results, row))
        self.catch_up(results.trials)

    def _write_artifacts(self, results: Results, write_report: WriteReport | None, folder: Path) -> list[str]:
        names = saved.save(results, folder)
        return names + (write_report(results, folder, self._with_text) if write_report and not self._failed else [])

    def _wait(self, seconds: float | None) -> None:
        if not self._courier.wait(seconds):
            self._courier.stop()
            self._fail(TimeoutError(f"it had not caught up after {seconds:g} s"))

    def _fail(self, error: Exception) -> None:
        self._failed = True
        if not self._warned:
            self._warned, address = True, saved.without_credentials(self._address)
            command = shlex.join(
                ["outrider", "report", self._home, "--tracking", address, *["--log-text"] * self._log_text]
            )
            where = f" at {self._folder / local.DATABASE}" if self._is_local else ""
            log.warning(
                "MLflow failed%s: %s. Once the results are saved, this uploads them: %s", where, explain(error), command
            )


def _close(runs: Runs, status: str) -> None:
    try:
        runs.store.end(runs.parent, status)
    finally:
        runs.store.close()
