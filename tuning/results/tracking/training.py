"""A training run's options and metrics in MLflow."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outrider.tuning.results.files import without_credentials
from outrider.tuning.results.tracking.store import MlflowStore, resolve_tracking_uri, root_cause

log = logging.getLogger(__name__)


class TrainingTracker:
    """Logs one training run to MLflow. After a failure it warns once and logs nothing more, so training goes on."""

    def __init__(self, address: str | None, out: Path, name: str, resumed: str | None) -> None:
        """Without an address the store is a file in `out`. `run` is None once tracking has failed."""
        address = resolve_tracking_uri(address, out)
        self.address = without_credentials(address)
        self.run: str | None = None
        with self._guarded():
            self._store = store = MlflowStore(address, out, name)
            known = resumed and list(store.search_runs(f"attributes.run_id = '{resumed}'"))
            self.run = resumed if known else store.start_run(name, {})

    def log_params(self, params: Mapping[str, Any]) -> None:
        if self.run:
            with self._guarded():
                self._store.log(self.run, params=params)

    def log_metrics(self, steps: Mapping[int, Mapping[str, float]]) -> None:
        if self.run:
            with self._guarded():
                points = [(name, step, value) for step, row in steps.items() for name, value in row.items()]
                self._store.log(self.run, points)

    def close(self, status: str) -> None:
        if self.run:
            with self._guarded():
                self._store.end_run(self.run, status)
                self._store.close()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each store and transport has errors of its own
            self.run = None
            log.warning("MLflow failed at %s: %s. Training goes on without it.", self.address, root_cause(error))
