"""What a release stored opens, resumes and runs, with the values that the release gave."""

import csv
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import optuna
import pyarrow.parquet as pq
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage

from outrider import LLM, SamplingParams
from tests.released.command_line import output_of, replies_of, run
from tests.released.storage import RELEASES

EXPECTED = {release: json.loads((release / "expected.json").read_text()) for release in RELEASES}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def each(section, having=None):
    """Runs a test for each release, and each entry of one section of its expected.json."""
    cases = [
        pytest.param(release, name, entry, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, entry in EXPECTED[release][section].items()
        if not having or having in entry
    ]
    return pytest.mark.parametrize(("release", "name", "expected"), cases)


def assert_decodes_as_released(expected):
    """An exact method gives the same tokens with any drafter, so only its passes show that the drafter was read."""
    for reply, released in zip(replies_of(expected["flags"]), expected["replies"], strict=True):
        assert (reply["token_ids"], reply["text"]) == (released["token_ids"], released["text"])
        assert reply["target_passes"] <= released["target_passes"]


def contents(folder, *patterns):
    return {path: path.read_bytes() for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def query(folder, sql):
    with closing(sqlite3.connect(folder / "mlflow.db")) as database:
        return database.execute(sql).fetchall()


def logged_steps(folder):
    """The lines of metrics.jsonl, of the folder's only run."""
    [path] = folder.glob("runs/*/metrics.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def trials_in(folder):
    storage = JournalStorage(JournalFileBackend(str(folder / "study.journal")))
    [name] = optuna.get_all_study_names(storage)
    trials = optuna.load_study(study_name=name, storage=storage).trials
    return [(trial.state.name, trial.params, trial.values, trial.datetime_start) for trial in trials]


@each("decoders")
def test_a_stored_decoder_gives_the_released_tokens(restored, release, name, expected):
    restored(release, *re.findall(r"results/([\w-]+)", expected["flags"]))
    assert_decodes_as_released(expected)


@each_release
def test_the_keys_of_a_decoder_file_are_arguments_of_llm(restored, release):
    restored(release)
    settings = yaml.safe_load(Path("decoder.yaml").read_text())
    del settings["version"]
    greedy = EXPECTED[release]["decoders"]["decoder file"]["replies"][0]
    for open_llm in (lambda: LLM(**settings), lambda: LLM.from_config("decoder.yaml", max_batch=2)):
        with open_llm() as llm:
            [output] = llm.chat([[{"role": "user", "content": "from 1"}]], SamplingParams(max_tokens=16))
        assert (output.token_ids, output.text) == (greedy["token_ids"], greedy["text"])
        assert output.stats.target_passes <= greedy["target_passes"]


@each("trainings")
def test_a_finished_training_is_not_repeated(restored, release, name, expected):
    restored(release, name)
    folder, work = Path("results", name), ("text.jsonl", "labels.jsonl", "features/*")
    text, has_checkpoint = contents(folder, *work), any(folder.glob("runs/*/checkpoint.pt"))
    steps, runs = (logged_steps(folder), query(folder, "select run_uuid from runs")) if has_checkpoint else ([], [])

    printed = json.loads(output_of(expected["command"]))
    assert printed["steps"] == expected["steps"]
    assert contents(folder, *work) == text
    if has_checkpoint:  # the other kinds keep only their text, and fit again
        assert {key: printed["metrics"][key] for key in expected["metrics"]} == pytest.approx(expected["metrics"])
        assert (logged_steps(folder), query(folder, "select run_uuid from runs")) == (steps, runs)
        assert_decodes_as_released(EXPECTED[release]["decoders"][name])


@each("trainings", having="killed_checkpoint_step")
def test_a_killed_training_goes_on_from_its_checkpoint(restored, release, name, expected):
    restored(release, f"{name}-killed")
    folder = Path(f"results/{name}-killed")
    text, before = contents(folder, "text.jsonl", "labels.jsonl"), logged_steps(folder)
    [(mlflow_run,)] = query(folder, "select run_uuid from runs")

    printed = json.loads(output_of(f"{expected['command']}-killed"))
    after = logged_steps(folder)
    assert after[: len(before)] == before
    new_steps = [row["step"] for row in after[len(before) :]]
    assert new_steps == list(range(expected["killed_checkpoint_step"] + 1, expected["steps"] + 1))
    for key in ("loss", "learning_rate"):  # as in the unbroken run, up to another processor's rounding
        assert printed["metrics"][key] == pytest.approx(expected["metrics"][key], rel=1e-3)
    assert contents(folder, "text.jsonl", "labels.jsonl") == text
    assert query(folder, "select run_uuid, status from runs") == [(mlflow_run, "FINISHED")]


@each_release
def test_other_options_start_a_run_on_the_stored_text_and_another_model_is_refused(restored, release):
    restored(release, "medusa")
    folder, command = Path("results/medusa"), EXPECTED[release]["trainings"]["medusa"]["command"]
    kept = contents(folder, "text.jsonl", "runs/*/*")
    refused = run(command.replace("models/target", "models/draft"))
    assert refused.status == 2 and "model" in refused.stderr

    (folder / "decoder.yaml").write_text(edited := (folder / "decoder.yaml").read_text() + "max_batch: 3  # mine\n")
    assert json.loads(output_of(command.replace("epochs=30", "epochs=1")))["steps"] == 2
    assert (folder / "previous/1/decoder.yaml").read_text() == edited
    assert len(list(folder.glob("runs/*/checkpoint.pt"))) == 2
    assert kept.items() <= contents(folder, "text.jsonl", "runs/*/*").items()


@each("sweeps")
def test_a_sweep_keeps_its_trials_and_takes_more(restored, release, name, expected):
    restored(release, name)
    folder = Path("results", name)
    before, mlflow_runs = trials_in(folder), query(folder, "select run_uuid from runs")
    parents = "select run_uuid from runs except select run_uuid from tags where key = 'mlflow.parentRunId'"
    parent = query(folder, parents)
    refused = run(f"{expected} --max-tokens 9")
    assert refused.status == 2 and "max_tokens" in refused.stderr

    edited = [path.read_text() + "max_batch: 3  # mine\n" for path in folder.glob("best.yaml")]  # a killed one has none
    for text in edited:
        (folder / "best.yaml").write_text(text)
    output_of(f"{expected} --trials {len(before) + 1}")
    assert [path.read_text() for path in folder.glob("previous/1/best.yaml")] == edited
    *kept, added = trials_in(folder)
    assert kept == before
    assert added[0] == "COMPLETE" and added[1] not in [params for _, params, *_ in before]
    table = pq.read_table(folder / "trials.parquet").to_pydict()
    assert table["number"] == list(range(len(before) + 1))
    objective = yaml.safe_load(Path(f"{name}.yaml").read_text()).get("objective", "tokens_per_s")
    assert table[objective][:-1] == [values[0] for _, _, values, _ in before]
    assert set(mlflow_runs) < set(query(folder, "select run_uuid from runs")) and query(folder, parents) == parent
    plain = EXPECTED[release]["decoders"]["plain"]
    assert_decodes_as_released(plain | {"flags": f"--config {folder}/best.yaml --prompts decode.jsonl"})


@each_release
@pytest.mark.parametrize("name", ["bench", "sweep"])
def test_a_report_made_again_holds_the_stored_figures(restored, release, name):
    def table(name):
        with (folder / "tables" / name).open(newline="") as file:
            return list(csv.DictReader(file))

    def figures():
        columns = ("method", "tokens_per_s", "speedup", "tokens_per_pass", "identical")
        trials = table("trials.csv") if name == "sweep" else []
        return (
            [[row[column] for column in columns] for row in table("methods.csv")],
            sorted((row["number"], row["method"], row["tokens_per_pass"]) for row in trials),
        )

    restored(release, name)
    folder = Path("results", name)
    released, data = figures(), contents(folder, "results.json", "*.parquet", "best.yaml")
    for path in (folder / "report.html", folder / "tables/methods.csv", *folder.glob("tables/trials.csv")):
        path.unlink()

    output_of(f"report {folder}")
    assert figures() == released
    assert contents(folder, "results.json", "*.parquet", "best.yaml") == data
    page = (folder / "report.html").read_text()
    for method, _, _, tokens_per_pass, _ in released[0]:
        assert method in page and f"{float(tokens_per_pass):.2f}" in page


@each_release
def test_a_bench_folder_takes_another_bench_and_loses_no_results(restored, release):
    restored(release, "bench")
    folder = Path("results/bench")
    released, mlflow_runs = contents(folder, "results.json", "*.parquet"), query(folder, "select run_uuid from runs")
    output_of(EXPECTED[release]["bench"])
    assert (folder / "results.json").read_bytes() not in released.values()
    elsewhere = contents(folder, "**/results.json", "**/*.parquet")
    assert set(released.values()) <= {data for path, data in elsewhere.items() if "artifacts" not in path.parts}
    assert set(mlflow_runs) < set(query(folder, "select run_uuid from runs"))
