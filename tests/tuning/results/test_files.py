"""Writing results to files and reading them back."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from outrider.pipelines.engine.timeline import TimelineEvent
from outrider.platform.core.errors import InputError
from outrider.tuning.bench.summary import METRICS
from outrider.tuning.results import files
from tests.support import results as fake


def awkward():
    conditions = {"$tuple": [1], "keys": {(1, 2): None, 3: float("inf")}, "count": np.int64(3), "odd": "\ud800"}
    requests = [fake.request("plain", id) for id in (1, "1", 2**70)]
    return fake.bench([fake.row("plain", tokens=np.int64(5))], conditions=conditions, requests=requests)


@pytest.mark.parametrize("make", [fake.sweep, fake.bench, fake.empty, awkward])
def test_what_is_saved_comes_back_the_same(make, tmp_path):
    names = files.write_results(results := make(), tmp_path)
    assert sorted(names) == sorted(path.name for path in tmp_path.iterdir())
    assert ("trials.parquet" in names) == (results.kind == "sweep")
    assert files.read_results(tmp_path) == results


def test_timelines_are_not_saved(tmp_path):
    files.write_results(
        fake.bench(timelines={"plain": {"target": [TimelineEvent("compute", "pass", 0, 1, {})]}}), tmp_path
    )
    assert files.read_results(tmp_path) == fake.bench()


def test_trials_are_rows(tmp_path):
    files.write_trials([fake.trial(0, breaches=[]), fake.trial(1), fake.trial(2)], tmp_path)
    table = pq.read_table(tmp_path / "trials.parquet")
    good, pruned, failed = table.to_pylist()
    assert set(METRICS) < set(table.column_names) and table.schema.metadata[b"outrider.version"] == b"1"
    assert (good["feasible"], good["speedup"]) == (True, fake.trial(0).figures["speedup"])
    assert (json.loads(good["options"]), good["backend"]) == (fake.trial(0).options, "c")
    assert (pruned["number"], pruned["state"], pruned["feasible"]) == (1, "PRUNED", False)
    assert (failed["error"], failed["speedup"]) == ("Out of memory", None)
    assert json.loads(failed["devices"]) == {"target": 1, "draft": 1}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("results.json", None, "Cannot read .*results.json"),
        ("requests.parquet", None, "Cannot read .*requests.parquet"),
        ("results.json", lambda data: data[:100], "results.json is damaged"),
        ("results.json", lambda data: b"[]", "no format version"),
        ("results.json", lambda data: data.replace(b'"version": 1', b'"version": 2'), "version 2.*Upgrade"),
        ("results.json", lambda data: data.replace(b'"tokens": 1024', b'"tokens": "many"'), "final.rows.0.tokens"),
        ("requests.parquet", lambda data: data[:-9], "requests.parquet is damaged"),
    ],
)
def test_a_bad_file_is_named(name, change, message, tmp_path):
    files.write_results(fake.bench(), tmp_path)
    path = tmp_path / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(InputError, match=message):
        files.read_results(tmp_path)


def test_a_full_disk_leaves_the_old_results(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    names = files.write_results(fake.sweep(), tmp_path)
    monkeypatch.setattr(Path, "replace", full)
    with pytest.raises(OSError, match="No space"):
        files.write_results(replace(fake.sweep(prompts=2), name="later"), tmp_path)
    assert files.read_results(tmp_path) == fake.sweep() and len(list(tmp_path.iterdir())) == len(names)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("postgresql://me:p@ss@db:5432/runs failed", "postgresql://db:5432/runs failed"),
        ("postgresql://me:pa/s?s@db/runs", "postgresql://db/runs"),
        ("'https://host/v1?key=abc' refused", "'https://host/v1' refused"),
        ("Why? Ask me@example.org", "Why? Ask me@example.org"),
        ("sqlite:////home/me@work/mlflow.db", "sqlite:////home/me@work/mlflow.db"),
    ],
)
def test_credentials_are_dropped(text, left):
    assert files.without_credentials(text) == left
