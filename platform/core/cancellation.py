"""Cooperative cancellation of work on a thread, since a thread cannot be stopped from outside."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Ends cancelled work. It is not an `Exception`, so that no handler mistakes it for a failure."""


@contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Within the block, `raise_if_cancelled` on this thread raises once the event is set."""
    token = _cancelled.set(event)
    try:
        yield
    finally:
        _cancelled.reset(token)


def raise_if_cancelled() -> None:
    """Raises `Cancelled` if this thread's work was cancelled. Call it between the parts of a long computation."""
    if (event := _cancelled.get()) and event.is_set():
        raise Cancelled
