"""Timelines in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from outrider.pipelines.engine.timeline import TimelineEvent
from outrider.platform.core.files import write_atomically


def write_trace(path: Path, timelines: Mapping[str, Mapping[str, Sequence[TimelineEvent]]]) -> None:
    """Writes a process for each method and a thread for each of its workers. All methods start at time 0."""
    entries: list[dict[str, Any]] = []
    for pid, (method, workers) in enumerate(timelines.items(), 1):
        origin = min((event.start_ns for events in workers.values() for event in events), default=0)
        entries.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": method}})
        for tid, (worker, events) in enumerate(workers.items(), 1000 * pid + 1):
            entries.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": worker}})
            entries += (_entry(event, origin) | {"pid": pid, "tid": tid} for event in events)
    write_atomically(path, json.dumps({"traceEvents": entries, "displayTimeUnit": "ms"}))


def _entry(event: TimelineEvent, origin: int) -> dict[str, Any]:
    start, length = (event.start_ns - origin) / 1e3, (event.end_ns - event.start_ns) / 1e3
    if event.kind == "round":  # a round's canvases would make the file huge
        args = {key: event.details[key] for key in ("request", "winner")}
        return {"ph": "i", "cat": event.kind, "name": event.name, "ts": start + length, "args": args}
    return {"ph": "X", "cat": event.kind, "name": event.name, "ts": start, "dur": length, "args": event.details}
