"""A parent run and its children. Each write looks at what is there first, so any can be repeated after a kill."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from outrider.tuning.tracking.entries import Entry
from outrider.tuning.tracking.store import Point, Store, flat, key

_ID, _CHILD, _PARENT = "outrider.id", "outrider.child", "mlflow.parentRunId"


class Runs:
    def __init__(self, store: Store, name: str, id: str) -> None:
        self.store, id = store, re.sub(r"[^\w.-]", "_", id)  # it goes into a query
        if found := next(store.runs(f"tags.`{_ID}` = '{id}'"), None):
            self.parent: str = found.info.run_id
            store.client.update_run(self.parent, "RUNNING")
        else:
            self.parent = store.start(name, {_ID: id})
        children = list(store.runs(f"tags.`{_PARENT}` = '{self.parent}'")) if found else []
        # A child is ended last, so one that is still running may lack anything.
        self._ended = {run.data.tags.get(_CHILD) for run in children if run.info.status != "RUNNING"}
        self._cut_off = {run.data.tags.get(_CHILD, run.info.run_id): run for run in children if _is_running(run)}

    def add(self, entry: Entry) -> None:
        if entry.name in self._ended:
            return
        if found := self._cut_off.pop(entry.name, None):
            run = found.info.run_id
            self._update(found, entry)
        else:
            run = self.store.start(entry.name, {_PARENT: self.parent, _CHILD: entry.name}, entry.started)
            self.store.log(run, entry.points, entry.params, entry.tags)
        self.store.end(run, entry.status, entry.ended)
        self._ended.add(entry.name)

    def close_strays(self) -> None:
        while self._cut_off:
            _, stray = self._cut_off.popitem()
            self.store.log(stray.info.run_id, tags={_CHILD: "", "error": "It was cut off before it was recorded."})
            self.store.end(stray.info.run_id, "KILLED")

    def describe(self, entry: Entry) -> None:
        run = self.store.client.get_run(self.parent)
        for stale in run.data.tags.keys() - flat(entry.tags).keys():
            if stale.startswith("best."):
                self.store.client.delete_tag(self.parent, stale)
        self._update(run, entry)

    def attach(self, folder: Path, names: Sequence[str]) -> None:
        for name in names:
            self.store.client.log_artifact(self.parent, str(folder / name), name.rpartition("/")[0] or None)

    def _update(self, run: Any, entry: Entry) -> None:
        """A parameter cannot be changed, so a new value for one becomes a tag."""
        params, id = flat(entry.params), run.info.run_id
        changed = {name: value for name, value in params.items() if run.data.params.get(name, value) != value}
        fresh = {name: value for name, value in params.items() if name not in run.data.params}
        self.store.log(id, self._unlogged(run, entry.points), fresh, entry.tags | {"now": changed})

    def _unlogged(self, run: Any, points: Sequence[Point]) -> list[Point]:
        latest: dict[tuple[str, int], float] = {}
        for name in {key(name) for name, _, _ in points} & run.data.metrics.keys():
            history = self.store.client.get_metric_history(run.info.run_id, name)
            latest |= {(name, each.step): each.value for each in sorted(history, key=lambda each: each.timestamp)}
        return [(name, step, value) for name, step, value in points if latest.get((key(name), step)) != value]


def _is_running(run: Any) -> bool:
    return run.info.status == "RUNNING"
