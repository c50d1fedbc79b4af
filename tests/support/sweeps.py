"""Fixtures that run a sweep with its workers in the test's own process."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from outrider.actors.placement import LocalPlacement
from outrider.tuning.results import saving
from outrider.tuning.sweep import run
from outrider.tuning.sweep.config import read_sweep


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr(run, "open_placement", lambda kind: LocalPlacement())
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture
def tune(sweep_file, tmp_path, monkeypatch):
    """Runs a sweep with no report and no MLflow, which would take longer than the sweep itself."""
    monkeypatch.setattr(saving, "open_tracking", lambda out, *_: nullcontext(saving.ResultDestination(out, Mock())))

    def run_sweep(out="out", **changes):
        return run.run_sweep(read_sweep(sweep_file(**{"workers": 1} | changes)), str(tmp_path / out), lambda *_: [])[0]

    return run_sweep
