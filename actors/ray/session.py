"""The one connection to Ray that a process can have, shared by all who need it."""

import atexit
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from types import FrameType
from typing import Any

import ray
from ray._private import ray_constants, worker

from outrider.actors import overrides
from outrider.actors.ray.cluster import joined_cluster
from outrider.actors.ray.embedded import run_embedded_ray
from outrider.platform.core.errors import OutriderError

log = logging.getLogger(__name__)

_START_ATTEMPTS = 3

_lock = threading.RLock()
_users = 0
_keeper: "_ConnectionThread | None" = None


def acquire() -> None:
    """Have Ray until `release`: the caller's own, the one at `RAY_ADDRESS`, or a private one."""
    global _users, _keeper
    with _lock:
        if _keeper is None and not ray.is_initialized():
            _keeper = _connect()
        _users += 1


def release() -> None:
    """The last user to leave ends the connection, if `acquire` made it."""
    global _users, _keeper
    with _lock:
        _users -= 1
        if _users == 0 and _keeper is not None:
            keeper, _keeper = _keeper, None
            keeper.close()


class _StartFailed(OutriderError):
    """Ray failed for a reason that is not in the user's input."""


def _connect() -> "_ConnectionThread":
    """Ray has time limits of its own that cannot be raised, so a failed start is tried again."""
    for _ in range(_START_ATTEMPTS - 1):
        try:
            return _ConnectionThread()
        except _StartFailed as error:
            log.warning("%s Trying again.", error)
    return _ConnectionThread()


class _ConnectionThread:
    """Holds the connection on a thread of its own.

    Ray's processes die with the thread that started them, which a caller's might do early. And no Ctrl-C can land
    on this thread to leave Ray half started or half stopped.
    """

    def __init__(self) -> None:
        self._started: Future[None] = Future()
        self._closing = threading.Event()
        self._closed = threading.Event()
        threading.Thread(target=self._keep, name="outrider-ray", daemon=True).start()
        try:
            atexit.register(self.close)
            os.register_at_fork(after_in_child=self._closed.set)  # a forked child has no such thread to wait for
            _swap_sigterm_handler(signal.SIG_DFL, _exit)
            self._started.result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._closing.set()
        self._closed.wait()
        atexit.unregister(self.close)
        _swap_sigterm_handler(_exit, signal.SIG_DFL)

    def _keep(self) -> None:
        address = os.environ.get("RAY_ADDRESS") or "local"
        try:
            with _unobtrusive(), run_embedded_ray() if address == "local" else joined_cluster(address):
                self._started.set_result(None)
                self._closing.wait()
        except Exception as error:
            if self._started.done():
                raise
            failed = _StartFailed(f"Ray could not start: {str(error).rstrip('.')}.")
            self._started.set_exception(error if isinstance(error, OutriderError) else failed)
        finally:
            self._closed.set()


@contextmanager
def _unobtrusive() -> Iterator[None]:
    """Keep Ray off standard output, which carries results, and away from our signals and debugger."""

    def relay(batch: dict[str, Any], ignore_prefix: bool) -> None:
        # What roles print is passed on. Ray's own notices repeat what a failed call already raises.
        if batch.get("pid") not in ("raylet", "autoscaler"):
            worker.print_worker_logs(batch, sys.stderr, ignore_prefix)

    with (
        overrides.attribute(worker, "print_to_stdstream", relay),  # no option of `ray.init` silences all of it
        overrides.attribute(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        overrides.environment(PYTHONBREAKPOINT=os.environ.get("PYTHONBREAKPOINT")),
    ):
        yield


def _exit(signum: int, frame: FrameType | None) -> None:
    sys.exit(128 + signum)


def _swap_sigterm_handler(old: Any, new: Any) -> None:
    """Leaves a handler of the program's own in place."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == old:
        signal.signal(signal.SIGTERM, new)
