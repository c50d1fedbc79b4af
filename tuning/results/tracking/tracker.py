"""Calls made in order on a thread of their own, so that the caller chooses how long to wait for them.

A bench or a sweep in MLflow, written from a thread of its own so that no server holds the work up.
"""

import logging
import shlex
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Self

from outrider.platform.data.uris import is_remote
from outrider.tuning.output.names import BEST
from outrider.tuning.results import files as saved
from outrider.tuning.results.schema import Results, Trial
from outrider.tuning.results.tracking import local_store
from outrider.tuning.results.tracking.runs import (
    ParentRun,
    RunData,
    experiment_tags,
    method_run_data,
    parent_run_data,
    trial_run_data,
)
from outrider.tuning.results.tracking.store import MlflowStore, import_mlflow, resolve_tracking_uri, root_cause
from outrider.tuning.results.tracking.traces import log_traces


class AsyncLogger:
    def __init__(self, failed: Callable[[Exception], None]) -> None:
        """After a call raises, `failed` is told and the calls behind it are dropped."""
        self._on_error, self._stopped = failed, False
        self._queue = SimpleQueue[tuple[Callable[[], object], threading.Event] | None]()
        self._last = threading.Event()
        self._last.set()
        # A daemon, unlike an executor's threads, so that a call that hangs cannot keep the process alive.
        threading.Thread(target=self._work, name="mlflow", daemon=True).start()

    @property
    def idle(self) -> bool:
        return self._last.is_set()

    def submit(self, call: Callable[[], object]) -> None:
        self._last = threading.Event()
        self._queue.put((call, self._last))

    def wait(self, seconds: float | None) -> bool:
        """Whether every call so far was made, or dropped, in time."""
        return self._last.wait(seconds)

    def stop(self) -> None:
        """Drops the calls that have not begun. The thread ends after the one that has."""
        self._stopped = True
        self._queue.put(None)

    def _work(self) -> None:
        for call, done in iter(self._queue.get, None):
            try:
                if not self._stopped:
                    call()
            except Exception as error:  # each store and transport has errors of its own
                self._stopped = True
                self._on_error(error)
            finally:
                done.set()


log = logging.getLogger(__name__)

WriteReport = Callable[[Results, Path, bool], list[str]]  # into a folder, with text or without. Returns the names

_TRIAL_WAIT_S, _EXIT_WAIT_S = 0.1, 3.0


class ResultTracker:
    def __init__(
        self,
        address: str | None,
        folder: Path,
        name: str,
        id: str,
        *,
        home: str = "",
        log_text: bool = False,
        timeout_s: float | None = 60,
    ) -> None:
        """Without an address, here or in MLFLOW_TRACKING_URI, the store is in `folder`.

        `home` is where the user will find the results, if `folder` is only a working copy. Without `log_text`, prompts
        and replies go only to a store in `folder` that stays on this machine. `patience` is how many seconds
        `conclude` waits for any other store.
        """
        self._address, self._folder, self._name, self._id = resolve_tracking_uri(address, folder), folder, name, id
        self._is_local = local_store.is_store_of(self._address, folder)
        self._results_address, self._timeout_s = home or str(folder), None if self._is_local else timeout_s
        self._runs: ParentRun | None = None
        self._logger: AsyncLogger
        self._log_text, self._with_text = log_text, log_text or (self._is_local and not is_remote(home))
        self._failed = self._warned = False

    @property
    def address(self) -> str | None:
        """Without its credentials. None if the store lacks something that it was to be given."""
        return None if self._failed else self._address if self._is_local else saved.without_credentials(self._address)

    def __enter__(self) -> Self:
        self._connect()
        self._logger.wait(None if self._is_local else _TRIAL_WAIT_S)
        return self

    def log_trial(self, trial: Trial) -> None:
        """A store that keeps up is written before this returns, and so not while the next trial is being timed."""
        keeps_up = self._logger.idle
        self._add_trial(trial)
        self._logger.wait(_TRIAL_WAIT_S if keeps_up else 0)

    def log_missing_trials(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            self._add_trial(trial)
        self._submit(ParentRun.close_interrupted)
        self._logger.wait(None if self._is_local else _TRIAL_WAIT_S)

    def log_results(self, results: Results, write_report: WriteReport | None = None, files: Sequence[str] = ()) -> None:
        """`files` names the results and the report in the folder, if those were just written and hold the text.

        Otherwise, or if this store gets no text, both are written again for the upload.
        """
        if self._failed:  # the server may be back
            self._logger.stop()
            self._connect()
        results = results if self._with_text else saved.without_text(results)
        try:
            with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                self._log_metrics(results)
                folder = self._folder if files and self._with_text else Path(scratch)
                names = files if folder == self._folder else self._write_artifacts(results, write_report, folder)
                self._submit(lambda runs: runs.log_artifacts(folder, names))
                if results.kind == "sweep" and results.best and (self._folder / BEST).is_file():
                    self._submit(lambda runs: runs.log_artifacts(self._folder, [BEST]))
                self._submit(lambda runs: log_traces(runs.store, runs.run_id, results.final.samples))
                self._wait(self._timeout_s)
        except Exception as error:
            self._fail(error)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        status = "FINISHED" if kind is None else "FAILED" if issubclass(kind, Exception) else "KILLED"
        if not self._failed:
            self._wait(_EXIT_WAIT_S if status == "KILLED" else self._timeout_s)
        self._logger.stop()
        if runs := self._runs:  # even after a failure, so that the parent does not stay running
            self._logger = AsyncLogger(self._fail)
            self._logger.submit(lambda: _close(runs, status))
            self._wait(_EXIT_WAIT_S if self._failed or status == "KILLED" else self._timeout_s)
            self._logger.stop()

    def _connect(self) -> None:
        self._failed, self._logger = False, AsyncLogger(self._fail)
        self._logger.submit(import_mlflow)
        self._logger.wait(None)  # it takes seconds of a core, which would count against a trial
        self._logger.submit(self._open)

    def _open(self) -> None:
        self._runs = ParentRun(
            MlflowStore(self._address, self._folder, self._name, experiment_tags()), self._name, self._id
        )

    def _submit(self, write: Callable[[ParentRun], object]) -> None:
        if not self._failed:
            self._logger.submit(lambda: self._runs and write(self._runs))

    def _add(self, entry: RunData) -> None:
        self._submit(lambda runs: runs.add_child(entry))

    def _add_trial(self, trial: Trial) -> None:
        self._add(trial_run_data(trial if self._with_text else saved.trial_without_text(trial)))

    def _log_metrics(self, results: Results) -> None:
        self._submit(lambda runs: runs.update(parent_run_data(results)))
        for row in results.final.rows if results.kind == "bench" else ():
            self._add(method_run_data(results, row))
        self.log_missing_trials(results.trials)

    def _write_artifacts(self, results: Results, write_report: WriteReport | None, folder: Path) -> list[str]:
        names = saved.write_results(results, folder)
        return names + (write_report(results, folder, self._with_text) if write_report and not self._failed else [])

    def _wait(self, seconds: float | None) -> None:
        if not self._logger.wait(seconds):
            self._logger.stop()
            self._fail(TimeoutError(f"it had not caught up after {seconds:g} s"))

    def _fail(self, error: Exception) -> None:
        self._failed = True
        if not self._warned:
            self._warned, address = True, saved.without_credentials(self._address)
            command = shlex.join(
                ["outrider", "report", self._results_address, "--tracking", address, *["--log-text"] * self._log_text]
            )
            where = f" at {self._folder / local_store.DATABASE}" if self._is_local else ""
            log.warning(
                "MLflow failed%s: %s. Once the results are saved, this uploads them: %s",
                where,
                root_cause(error),
                command,
            )


def _close(runs: ParentRun, status: str) -> None:
    try:
        runs.store.end_run(runs.run_id, status)
    finally:
        runs.store.close()
