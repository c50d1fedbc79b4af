"""Who computed and who waited, noted by each host for itself."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from outrider.actors.handle import Future, Handle


class TimelineEvent(NamedTuple):
    kind: Literal["compute", "wait", "round"]
    name: str
    start_ns: int  # on the wall clock, which is the only one that nodes share
    end_ns: int
    details: dict[str, Any]


class Timeline:
    def __init__(self, enabled: bool) -> None:
        self.enabled, self.events = enabled, list[TimelineEvent]()

    def computing(self, name: str, **details: int) -> AbstractContextManager[Any]:
        return self.span("compute", name, details) if self.enabled else nullcontext()

    def mark(self, kind: Literal["round"], details: dict[str, Any]) -> None:
        self.events.append(TimelineEvent(kind, kind, now := time.time_ns(), now, details))

    def trace_waits(self, role: str, handle: Handle) -> Handle:
        """The handle, with its waits noted."""
        return _Watched(role, handle, self) if self.enabled else handle

    @contextmanager
    def span(self, kind: Literal["compute", "wait"], name: str, details: dict[str, int]) -> Iterator[None]:
        start = time.time_ns()
        try:
            yield
        finally:
            self.events.append(TimelineEvent(kind, name, start, time.time_ns(), details))


@dataclass
class _Watched:
    role: str
    handle: Handle
    timeline: Timeline
    counted: int | None = None  # bytes

    @property
    def traffic(self) -> int:
        return self.handle.traffic

    def call(self, method: str, *args: Any) -> Future[Any]:
        self.counted = self.traffic if self.counted is None else self.counted
        return _Awaited(self, self.handle.call(method, *args))


@dataclass
class _Awaited:
    watched: _Watched
    future: Future[Any]

    def result(self) -> Any:
        watched, details = self.watched, dict[str, int]()
        with watched.timeline.span("wait", f"waits for {watched.role}", details):
            value = self.future.result()
        details["bytes"], watched.counted = watched.traffic - (watched.counted or 0), watched.traffic  # since the last
        return value
