"""Restarts a worker whose process has died."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from outrider.actors.handle import Handle, WorkerDiedError
from outrider.actors.placement import Factory, Placement
from outrider.platform.core.errors import OutriderError

log = logging.getLogger(__name__)

T = TypeVar("T")
Hook = Callable[[Handle], object]

MAX_RESTARTS, RESTART_WINDOW_S = 3, 600  # a worker that dies more often has a cause that a restart does not cure


class RestartLimitError(OutriderError):
    """A worker has died too often to be restarted again."""


class Supervisor:
    """Starts one worker, and starts a replacement when that worker dies. `close` may be called from any thread.

    The worker is `factory(*args)`. `on_start` prepares each new worker, for example by loading a model.
    """

    def __init__(
        self, placement: Placement, name: str, factory: Factory, *args: Any, device: str, on_start: Hook | None = None
    ) -> None:
        self._placement, self._name, self._on_start = placement, name, on_start
        self._spawn = lambda: placement.start_worker(name, factory, *args, device=device)
        self._worker: Handle | None = None
        self._restart_times = list[float]()
        self._lock, self._closed = threading.Lock(), False

    def start(self) -> Handle:
        """Returns the running worker, or starts a new worker if none is running."""
        with self._lock:
            self._check_open()
            if self._worker:
                return self._worker
            worker = self._worker = self._spawn()
        try:
            if self._on_start:
                self._on_start(worker)
        except BaseException:
            self.stop()
            raise
        return worker

    def retry(self, work: Callable[[], T], attempts: int | None = None) -> T:
        """Runs `work`, which gets its worker from `start`, again whenever the worker dies.

        With `attempts`, the last attempt's `WorkerDiedError` is raised. Without, the restart limit applies.
        """
        failures = 0
        while True:
            try:
                return work()
            except WorkerDiedError as error:
                self.stop()
                if (failures := failures + 1) == attempts:
                    raise
                self.record_death(error, limited=attempts is None)

    def record_death(self, error: WorkerDiedError, limited: bool = True) -> None:
        """Clears the dead worker away, so that `start` replaces it. Raises if no replacement is allowed."""
        self.stop()
        self._check_open()
        now = time.monotonic()
        self._restart_times = [at for at in self._restart_times if now - at <= RESTART_WINDOW_S]
        if limited and len(self._restart_times) >= MAX_RESTARTS:
            limit = f"{MAX_RESTARTS} times in {RESTART_WINDOW_S // 60} minutes"
            raise RestartLimitError(f"{error} This worker was already replaced {limit}.") from error
        self._restart_times.append(now)
        log.warning("%s Starting another.", error)

    def stop(self) -> None:
        """Ends the running worker, if there is one."""
        with self._lock:
            worker, self._worker = self._worker, None
        if worker:
            self._placement.stop_worker(worker)

    def close(self) -> None:
        """Ends the running worker, and refuses to start another."""
        self._closed = True
        self.stop()

    def _check_open(self) -> None:
        if self._closed:
            raise OutriderError(f"The {self._name} has been closed.")
