"""One placement's use of Ray, which any thread may end."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from outrider.actors.ray import session
from outrider.platform.core.errors import OutriderError


class SessionClosedError(OutriderError):
    """The placement was closed, perhaps by another thread."""


class RaySession:
    """Any use of Ray after its shutdown would quietly start a new instance, and not a private one.

    So each use is made inside `held`, briefly, and waits are made outside it, in `pause`.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._ended = threading.Event()
        session.acquire()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:
            if self._ended.is_set() or not ray.is_initialized():
                raise SessionClosedError("The placement has been closed.")
            yield

    def sleep(self, seconds: float) -> None:
        self._ended.wait(seconds)

    @contextmanager
    def closing(self) -> Iterator[None]:
        """The last use."""
        with self._lock:
            first = not self._ended.is_set()
            try:
                self._ended.set()
                yield
            finally:
                if first:
                    session.release()
