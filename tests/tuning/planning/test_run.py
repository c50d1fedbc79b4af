"""Whole sweeps with no sweep file, on tiny models."""

import json
import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from outrider import InputError
from outrider.actors.factory import open_placement
from outrider.platform.prompts import Prompt
from outrider.tuning.planning import drafter_training
from outrider.tuning.planning import run as planning
from outrider.tuning.results import saving
from outrider.tuning.sweep import pool, run
from outrider.tuning.sweep.config import read_sweep
from outrider.tuning.training import train, trainer


@pytest.fixture
def tune(tiny, tmp_path, monkeypatch):
    """Runs with no report and no MLflow runs of the sweep, and fails if Ray is asked for."""
    monkeypatch.setattr(saving, "open_tracking", lambda out, *_: nullcontext(saving.ResultDestination(out, Mock())))
    monkeypatch.setattr(run, "open_placement", lambda kind: open_placement(kind) if kind == "local" else 1 / 0)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    (tmp_path / "log.jsonl").write_text("\n".join(json.dumps({"prompt": f"say {n} and {n}"}) for n in range(64)))

    def plan_and_run(decoder=None, progress=lambda *_: None, **flags):
        given = {"prompts": str(tmp_path / "log.jsonl"), "limit": 8, "trials": 2, "minutes": 5}
        given |= {"sampling": {"max_tokens": 12}} | flags
        layers = [{"model": tiny()} | (decoder or {})]
        return planning.plan_and_run_sweep(given, layers, str(tmp_path / "out"), lambda *_: [], progress)[0]

    return plan_and_run


def test_a_resumed_run_keeps_its_plan_and_its_trials(tune, monkeypatch):
    first = tune()
    assert [(trial.method, trial.figures["identical"]) for trial in first.trials] == [
        ("auto", 1),
        ("suffix-decoding", 1),
    ]
    monkeypatch.setattr(planning, "measure_speed", None)
    second = tune(trials=3, minutes=50)
    assert second.trials[:2] == first.trials and len(second.trials) == 3
    with pytest.raises(InputError, match="not comparable: concurrency was unset"):
        tune(concurrency=2)


@pytest.mark.parametrize(("method", "problem"), [("nope", "nope"), ("speculative", "draft")])
def test_a_wrong_method_is_refused_before_the_target_is_timed(tune, monkeypatch, tmp_path, method, problem):
    monkeypatch.setattr(planning, "measure_speed", None)
    with pytest.raises(InputError, match=problem):
        tune(methods=[method])
    assert not (tmp_path / "out").exists()


def test_no_drafter_is_trained_for_methods_that_use_none(tune, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(drafter_training, "MIN_AFFORDABLE_TOKENS", 1)
    results = tune({"draft": tiny(blur=0.3)}, methods=["suffix-decoding"], trials=1, minutes=0.1)
    assert results.best and not (tmp_path / "out" / "drafter").exists()


def test_with_no_time_left_one_trial_runs_and_the_overrun_is_reported(tune, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("outrider"), "propagate", True)
    results = tune(trials=1000, minutes=1e-6)
    assert len(results.trials) == 1 and results.best and not results.by_concurrency
    assert "longer than --minutes" in caplog.text


@pytest.mark.slow
def test_killed_training_resumes_and_its_drafter_is_tested_on_the_holdout(tune, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 0)
    monkeypatch.setattr(drafter_training, "MIN_AFFORDABLE_TOKENS", 1)
    decoder, steps = {"draft": tiny(blur=0.3)}, []

    def kill_at_step_three(description, done, total):
        if "epoch" in description:
            steps.append(done)
            if steps == [1, 2, 3]:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(decoder, kill_at_step_three, trials=1, minutes=60)
    texts = (folder := tmp_path / "out" / "drafter").joinpath("text.jsonl").read_text()
    results = tune(decoder, kill_at_step_three, trials=1, minutes=60)
    assert steps == list(range(1, 8)) and (folder / "text.jsonl").read_text() == texts
    assert len(texts.splitlines()) == 32 and not any("draft" in trial.settings for trial in results.trials)
    [trained] = (row for row in results.final.rows if "trained drafter" in row.method)
    assert trained.identical == 1 and not trained.failed
    assert (Path(results.best["draft"]) == folder) == (results.final.winner is trained)
    assert any(note.startswith("The trained drafter") for note in results.advice)


@pytest.fixture
def train_in_time(sweep_file, tmp_path, monkeypatch):
    """Trains for 100 s of a clock on which a text takes `text_s`, and a step `step_s`. Returns the texts, if done."""
    sweep, clock = read_sweep(sweep_file()), Mock(return_value=0)
    prompts = [Prompt(n, "log", f"say {n}") for n in range(64)]
    monkeypatch.setattr(drafter_training, "_training_cost", lambda decoder: 1)
    for module in (drafter_training, train):
        monkeypatch.setattr(module, "time", Mock(monotonic=clock))

    def run(text_s, step_s, seconds=100):
        def advance(description, done, total):
            clock.return_value += step_s if "epoch" in description else text_s if "writing" in description else 0

        is_trained = drafter_training.train_drafter(sweep, None, prompts, tmp_path / "d", seconds, advance)
        return is_trained and len((tmp_path / "d" / "text.jsonl").read_text().splitlines())

    return run


def test_generation_ends_in_time_to_train_and_a_resumed_training_adds_no_text(train_in_time):
    assert not train_in_time(text_s=2.5, step_s=100)
    assert train_in_time(text_s=2.5, step_s=1) == 20
    assert train_in_time(text_s=0, step_s=0, seconds=-1) == 20  # a finished drafter needs no time


def test_ray_is_used_only_for_a_cluster_or_several_workers(sweep_file, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(pool._ThisMachine, "free_cpus", lambda self: [2])
    monkeypatch.setattr(pool._ThisMachine, "free_gpus", lambda self: [0])
    one_thread = read_sweep(sweep_file())
    all_threads = replace(one_thread, decoder=replace(one_thread.decoder, threads=None))
    assert [pool.worker_placement(one_thread, count) for count in (1, 2)] == ["local", "ray"]
    assert pool.worker_placement(all_threads, 9) == "local"
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    assert pool.worker_placement(all_threads, 9) == "ray"


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ([], "Name a model with --model"),
        (["--model", "M", "--minutes", "0"], "--minutes must be above 0"),
        (["--model", "M", "--minutes", "nan"], "--minutes must be above 0"),
        (["--model", "M", "--max-kl", "-1"], "max_kl"),
    ],
)
def test_bad_flags_are_refused_before_any_file_is_written(cli, tmp_path, flags, problem):
    code, _, errors = cli("tune", "--out", tmp_path / "out", *flags)
    assert code == 2 and problem in errors and not (tmp_path / "out").exists()


def test_a_winner_that_cannot_adapt_is_saved_without_adapt(tune, tiny):
    results = tune({"draft": tiny(blur=0.3), "adapt": True}, methods=["prompt-lookup"], trials=1, minutes=0.1)
    assert results.best["method"] in ("plain", "prompt-lookup") and "adapt" not in results.best
