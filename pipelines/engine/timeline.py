"""The timeline of a traced run: when each worker computed, and when it waited for another."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from outrider.actors.handle import Future, Handle


class TimelineEvent(NamedTuple):
    """A span of computing or waiting on one worker, or the record of a diffusion round."""

    kind: Literal["compute", "wait", "round"]
    name: str
    start_ns: int  # on the wall clock, which is the only one that nodes share
    end_ns: int
    details: dict[str, Any]


class Timeline:
    """One worker's events. It records nothing unless it is enabled."""

    def __init__(self, enabled: bool) -> None:
        self.enabled, self.events = enabled, list[TimelineEvent]()

    def computing(self, name: str, **details: int) -> AbstractContextManager[Any]:
        return self.span("compute", name, details) if self.enabled else nullcontext()

    def mark(self, kind: Literal["round"], details: dict[str, Any]) -> None:
        self.events.append(TimelineEvent(kind, kind, now := time.time_ns(), now, details))

    def trace_waits(self, name: str, handle: Handle) -> Handle:
        """Wraps the handle to the worker `name`, so that the waits for its results are recorded."""
        return _TracedHandle(name, handle, self) if self.enabled else handle

    @contextmanager
    def span(self, kind: Literal["compute", "wait"], name: str, details: dict[str, int]) -> Iterator[None]:
        start = time.time_ns()
        try:
            yield
        finally:
            self.events.append(TimelineEvent(kind, name, start, time.time_ns(), details))


@dataclass
class _TracedHandle:
    """A handle that records each wait for a result."""

    name: str
    handle: Handle
    timeline: Timeline
    counted: int | None = None  # the traffic, in bytes, that earlier events account for

    @property
    def traffic(self) -> int:
        return self.handle.traffic

    def call(self, method: str, *args: Any) -> Future[Any]:
        self.counted = self.traffic if self.counted is None else self.counted
        return _TracedFuture(self, self.handle.call(method, *args))


@dataclass
class _TracedFuture:
    """A future that records its wait, and the bytes that its handle has carried since the previous wait."""

    traced: _TracedHandle
    future: Future[Any]

    def result(self) -> Any:
        traced, details = self.traced, dict[str, int]()
        with traced.timeline.span("wait", f"waits for {traced.name}", details):
            value = self.future.result()
        details["bytes"], traced.counted = traced.traffic - (traced.counted or 0), traced.traffic
        return value
