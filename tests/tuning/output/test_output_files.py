"""A command changes only files that it wrote and that are as it left them, and a set of files appears whole."""

import errno
import json
import os
import shutil
import sqlite3
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import pytest

from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError, OutriderError
from outrider.tuning.output import OutputFile, open_for_reading, open_output, renames
from outrider.tuning.output.manifest import MANIFEST
from outrider.tuning.output.names import REPORT_FILES
from outrider.tuning.output.remote import RemoteStore
from outrider.tuning.results import files as saved
from outrider.tuning.results.tracking import relocate
from tests.support import results as made
from tests.support.outputs import address, file_size_limit  # noqa: F401
from tests.support.results import minimal_bench

OLD = {"results.json": "old", "figures/a.pdf": "old", "tables/stale.csv": "old"}
NEW = {"results.json": "new", "figures/a.pdf": "new", "best.yaml": "new"}
BOTH = NEW | {f"previous/1/{name}": text for name, text in OLD.items()}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write(address, files, keep_previous=True):  # noqa: F811
    with (
        open_output(address, lambda out: out.check(OLD | NEW)) as out,
        out.replacing(OLD | NEW, keep_previous=keep_previous) as staged,
    ):
        put(staged, files)


def everything(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def visible(address):  # noqa: F811
    with open_for_reading(address) as folder:
        return {name: data.decode() for name, data in everything(folder).items() if "/." not in f"/{name}"}


@pytest.fixture
def edit(address, request):  # noqa: F811
    """Writes a file at the address, as its user would."""
    if address.startswith("s3:"):
        return lambda name, text: request.getfixturevalue("s3").write(f"my runs/a/{name}", text.encode())
    return lambda name, text: put(Path(address), {name: text})


def test_earlier_results_are_kept_whole_and_other_files_are_left_alone(address, edit):  # noqa: F811
    edit("figures/mine.pdf", "mine")
    write(address, OLD)
    write(address, NEW)
    assert visible(address) == BOTH | {"figures/mine.pdf": "mine"}
    write(address, OLD, keep_previous=False)
    assert visible(address).keys() == BOTH.keys() - {"best.yaml"} | {"figures/mine.pdf", "tables/stale.csv"}


def test_a_file_of_the_users_and_an_edited_one_are_refused(address, edit):  # noqa: F811
    write(address, OLD)
    edit("best.yaml", "mine")
    with pytest.raises(InputError, match=r"already has best\.yaml, which outrider did not write"):
        write(address, NEW)
    edit("figures/a.pdf", "odd")
    with pytest.raises(InputError, match=r"figures/a\.pdf.* has changed since outrider wrote it"):
        write(address, NEW)
    assert visible(address) == OLD | {"best.yaml": "mine", "figures/a.pdf": "odd"}


def test_an_edit_made_while_the_command_works_is_kept(address, edit):  # noqa: F811
    write(address, OLD)
    with open_output(address) as out, out.replacing(OLD, keep_previous=False) as staged:
        edit("figures/a.pdf", "edited")
        edit("tables/stale.csv", "edited")
        put(staged, NEW)
    assert visible(address) == NEW | {"tables/stale.csv": "edited", "previous/1/figures/a.pdf": "edited"}


@pytest.mark.parametrize("name", ["results.json", "figures", "previous", ".lock"])
def test_a_link_is_the_users(tmp_path, name):
    put(tmp_path, {"theirs": "mine", "out/other": ""})
    (tmp_path / "out" / name).symlink_to(tmp_path / "theirs")
    before = everything(tmp_path)
    with pytest.raises(InputError, match=f"already has {name}"):
        write(tmp_path / "out", NEW)
    assert everything(tmp_path) == before


def failing_at(step, error, patch):
    """Makes the given one of the calls that need room on the disk raise."""
    calls = count()

    def failing(real):
        def call(*arguments, **options):
            if next(calls) == step:
                raise error
            return real(*arguments, **options)

        return call

    for name in ("replace", "fsync", "mkdir"):
        patch.setattr(os, name, failing(getattr(os, name)))


@pytest.mark.parametrize("killed", [False, True])
def test_a_failure_at_any_step_leaves_the_old_set_or_the_new_one(tmp_path, monkeypatch, killed):
    write(tmp_path / "first", OLD)
    outcomes = []
    for step in count():
        folder, failed = shutil.copytree(tmp_path / "first", tmp_path / str(step)), True
        with monkeypatch.context() as patch, suppress(OutriderError, KeyboardInterrupt):
            if killed:  # so nothing is undone
                patch.setattr(renames, "_undo", lambda *_: None)
            failing_at(step, KeyboardInterrupt() if killed else OSError(errno.ENOSPC, "No space left"), patch)
            write(folder, NEW)
            failed = False
        assert visible(folder) in ((OLD, BOTH) if killed else (OLD if failed else BOTH,))
        outcomes.append((failed, visible(folder) == BOTH))
        write(folder, OLD)  # which a manifest that disagreed with the files would refuse
        assert not (folder / renames.STAGING).exists()
        if step > 30 and not any(failed for failed, _ in outcomes[-5:]):  # the last step has been passed
            break
    assert ((True, True) in outcomes) == killed


@pytest.mark.parametrize("failing", ["pending-v1.zip", "best.yaml", "results.json", MANIFEST])
def test_a_store_that_fails_part_way_holds_the_old_set_or_the_new_one(s3, monkeypatch, failing):
    write(place := s3.address("a"), OLD)
    real = RemoteStore.put

    def put_or_fail(store, name, data):
        if name.endswith(failing):
            raise OutriderError("The bucket is full.")
        real(store, name, data)

    with monkeypatch.context() as patch, pytest.raises(OutriderError, match="full"):
        patch.setattr(RemoteStore, "put", put_or_fail)
        write(place, NEW)
    assert visible(place) == (expected := OLD if failing.endswith(".zip") else BOTH)
    with open_output(place, lambda out: out.check(OLD | NEW)):
        pass
    assert {name: s3.read(f"a/{name}").decode() for name in expected} == expected
    assert not RemoteStore(place).sizes(".outrider")


def test_a_list_of_renames_cannot_lead_out_of_the_folder(tmp_path):
    put(tmp_path, {"mine": "", f"out/{renames.STAGING}/renames-v1.json": json.dumps([["../mine", "taken"]])})
    with pytest.raises(InputError, match="damaged"):
        write(tmp_path / "out", NEW)
    assert (tmp_path / "mine").exists()


@pytest.fixture
def bench(cli, tiny, prompts, monkeypatch):
    """With no charts, which take longer than the bench."""
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr("outrider.dashboards.report.charts.ReportCharts.render", lambda _: {})
    flags = ["--model", tiny(), "--prompts", prompts, "--methods", "plain", "--max-tokens", 4, "--repeats", 1]
    return lambda *more: cli("bench", *flags, *more)


def test_a_second_bench_keeps_the_first_even_on_a_full_disk(bench, cli, tmp_path):
    out, mine = tmp_path / "out", {"figures/search.pdf": "mine", "vllm.json": "mine", "best.yaml": "mine"}
    put(out, mine)
    assert bench("--out", out)[0] == 0
    first, before = saved.read_results(out), everything(out)
    assert {name for name in before if name.startswith("tables/")} <= set(REPORT_FILES["bench"])
    with file_size_limit(6000):
        code, _, error = bench("--out", out)
    assert (
        code == 1 and error.splitlines()[-1].startswith(f"Error: Cannot write to {out}") and everything(out) == before
    )

    assert bench("--out", out, "--limit", 2)[0] == 0
    assert saved.read_results(out / "previous/1") == first != saved.read_results(out)
    assert all((out / name).read_text() == "mine" for name in mine)
    assert b"mine" not in everything(out / "artifacts").values()
    assert cli("report", out / "previous/1")[0] == 0
    assert "holds other results" in cli("report", out / "previous/1", "--out", out)[2]


@pytest.mark.parametrize("name", ["results.json", "report.html", "tables/methods.csv", "mlflow.db"])
def test_a_bench_is_refused_before_it_loads_a_model(bench, tmp_path, name):
    put(out := tmp_path / "out", {name: ""})
    with closing(sqlite3.connect(out / name)) as database:
        database.execute("create table mine (x)")
    before = everything(out)
    code, printed, error = bench("--out", out)
    assert (code, printed, error.count("\n")) == (2, "", 1) and f"already has {name}" in error
    assert everything(out) == before


@pytest.mark.slow
def test_text_reaches_a_bucket_only_with_log_text(bench, cli, s3, tmp_path):
    def holds_text(key):
        with open_for_reading(s3.address(key)) as folder:
            in_rows = (folder / "results.json").exists() and saved.has_text(saved.read_results(folder))
            return in_rows or any(b"two three" in data for data in everything(folder).values())

    for key, flags in {"without": [], "with": ["--log-text"]}.items():
        assert bench("--out", s3.address(key), *flags)[0] == 0
        assert cli("report", s3.address("with" if flags else key), "--out", tmp_path / key)[0] == 0
        assert holds_text(key) == bool(flags) != ("text is left out" in (tmp_path / key / "report.html").read_text())
    for key, flags in {"page": [], "page with": ["--log-text"]}.items():
        assert cli("report", s3.address("with"), "--out", s3.address(key), *flags)[0] == 0
        assert holds_text(key) == bool(flags)


def test_a_report_replaces_its_own_files_and_keeps_those_from_before_the_manifest(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.dashboards.report.charts.ReportCharts.render", lambda _: {})
    saved.write_results(minimal_bench(made.row("a", 2)), run := tmp_path / "run")
    put(run, {"tables/methods.tex": "edited", "figures/tasks.png": "stale", "figures/search.pdf": "mine"})
    for _ in range(2):
        assert cli("report", run)[0] == 0
    kept = visible(run / "previous")
    assert kept == {"1/tables/methods.tex": "edited", "1/figures/tasks.png": "stale"}
    assert (run / "figures/search.pdf").read_text() == "mine" and not (run / "figures/tasks.png").exists()
    put(run, {"tables/methods.tex": "edited again"})
    assert "methods.tex has changed" in cli("report", run)[2]

    for flags in ([], ["--no-text"]):
        assert cli("report", run, "--out", tmp_path / "shared", *flags)[0] == 0
    assert b"zebra" not in b"".join(everything(tmp_path / "shared").values())
    put(tmp_path / "old", {"report.html": (run / "report.html").read_text()})
    assert "with prompts in it" in cli("report", run, "--out", tmp_path / "old", "--no-text")[2]


@pytest.fixture(params=["timeline", "profile", "index", "trace"])
def writing(request, cli, tiny, prompts, tmp_path):
    """writing(path, n) runs a command that writes one file, which differs with n. It reads tmp_path / "in.html"."""
    from outrider.tuning.denoiser.oracle import write_oracle

    model = write_oracle(tmp_path / "oracle") if request.param == "trace" else tiny()
    (read := tmp_path / "in.html").write_text(f"model: {model}\nmethod: plain\n")
    commands = {
        "timeline": lambda n: ["bench", "--config", read, "--limit", 1, "--max-tokens", 2 + n, "--timeline"],
        "profile": lambda n: ["profile", "--config", read, *["--quantization", "target=int8"] * n, "--out"],
        "index": lambda n: ["index", read, *[prompts] * n, "--whole", "--model", model, "--out"],
        "trace": lambda n: ["generate", f"copy a {'b' * n} =", "--config", read, "--trace"],
    }
    return lambda path, n=0: cli(*commands[request.param](n), path)


def test_a_single_file_replaces_no_input_or_edit_and_keeps_the_earlier_one(writing, tmp_path):
    put(tmp_path, {"mine.html": "mine"})
    (tmp_path / "link.html").symlink_to(tmp_path / "in.html")
    before = everything(tmp_path)
    for name, why in {
        "in.html": "command reads",
        "link.html": "command reads",
        "mine.html": "is not outrider's",
    }.items():
        code, _, error = writing(tmp_path / name)
        assert code == 2 and why in error
    assert "not an address" in writing("s3://bucket/a.html")[2] and everything(tmp_path) == before

    out = tmp_path / "out.html"
    assert writing(out)[0] == 0
    first = out.read_bytes()
    assert writing(out, 1)[0] == 0 and (tmp_path / "out.previous-1.html").read_bytes() == first != out.read_bytes()
    out.write_bytes(edited := out.read_bytes() + b"\n")
    assert "has changed since" in writing(out)[2] and out.read_bytes() == edited


def test_a_full_disk_leaves_a_single_file_as_it_was(cli, tmp_path):
    put(tmp_path, {"trace.json": '{"traceEvents": []}'})
    before, file = everything(tmp_path), OutputFile(tmp_path / "trace.json", "--timeline", "timeline")
    with (
        file_size_limit(100),
        pytest.raises(OutriderError, match=r"Cannot write to .*/trace\.json: File too large"),
        file.replacing() as path,
    ):
        path.write_text("x" * 200)
    with file_size_limit(400):
        code, _, error = cli("new", "idea", "--out", tmp_path)
    assert code and "idea.py: File too large" in error and everything(tmp_path) == before


def test_training_leaves_edits_alone_and_exports_whole_or_not_at_all(cli, tiny, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.tuning.training.train.TrainingTracker", lambda *_: Mock(run=None))

    def train(epochs, *flags):
        data = ["--model", tiny(), "--prompts", prompts, "--max-tokens", 8, "--ignore-eos"]
        return cli("train", "draft", "--draft", tiny(seed=1), *data, "--set", f"epochs={epochs}", "--out", out, *flags)

    def exported():
        return {name: data for name, data in everything(out).items() if not name.startswith("runs/")}

    out, mine = tmp_path / "out", {"features/notes.safetensors": "mine", "prompts.jsonl": "mine"}
    assert train(1)[0] == 0 and DecoderConfig.read(out / "decoder.yaml").draft == str(out)
    put(out, mine)
    first = exported()
    with monkeypatch.context() as patch:
        patch.setattr(DecoderConfig, "write", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
        assert train(2)[2].endswith(f"Error: Cannot write to {out}: No space left on device\n")
    assert "both uses" in train(2, "--draft", out)[2] and exported() == first
    assert "both uses" in train(2, "--config", out / "decoder.yaml")[2]
    assert "not an address" in train(2, "--out", "s3://bucket/a")[2]

    put(out, {"decoder.yaml": "edited"})
    assert "decoder.yaml has changed" in train(2)[2]
    (out / MANIFEST).unlink()  # as in a folder of the first release
    assert train(2)[0] == 0 and (out / "previous/1/decoder.yaml").read_text() == "edited"
    assert (out / "previous/1/model.safetensors").read_bytes() == first["model.safetensors"]
    assert all((out / name).read_text() == "mine" for name in mine)


def test_a_second_training_keeps_the_earlier_export_ready_to_use(cli, tiny, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.tuning.training.train.TrainingTracker", lambda *_: Mock(run=None))
    out, previous = tmp_path / "out", tmp_path / "out/previous/1"
    data = ["--model", tiny(), "--prompts", prompts, "--max-tokens", 8, "--ignore-eos", "--out", out]
    assert cli("train", "medusa", *data, "--set", "epochs=1")[0] == 0
    first = (out / "model.safetensors").read_bytes()
    assert cli("train", "medusa", *data, "--set", "epochs=1")[0] == 0 and not previous.parent.exists()

    shutil.rmtree(out / "runs")  # the export is now the only copy of those weights
    assert cli("train", "medusa", *data, "--set", "epochs=2")[0] == 0
    assert (previous / "model.safetensors").read_bytes() == first != (out / "model.safetensors").read_bytes()
    for folder in (out, previous):
        assert DecoderConfig.read(folder / "decoder.yaml").draft == str(folder)
        assert (folder / "decoder.yaml").read_text().startswith("version: ")
        assert cli("generate", "hi", "--config", folder / "decoder.yaml", "--max-tokens", 4)[0] == 0


def test_a_second_calibration_keeps_the_earlier_one_which_has_no_run(cli, tiny, prompts, tmp_path):
    out, previous = tmp_path / "out", tmp_path / "out/previous/1"
    data = ["--model", tiny(), "--draft", tiny(seed=1), "--prompts", prompts, "--max-tokens", 8, "--out", out]
    assert cli("train", "draft-vocab-trimming", *data, "--set", "size=100", "--out", tmp_path / "moved")[0] == 0
    (tmp_path / "moved").rename(out)
    first = (out / "vocabulary.safetensors").read_bytes()
    assert cli("train", "draft-vocab-trimming", *data, "--set", "size=50")[0] == 0
    config = DecoderConfig.read(previous / "draft-vocab-trimming.yaml")
    assert (config.draft, config.draft_vocabulary) == (str(tiny(seed=1)), str(previous / "vocabulary.safetensors"))
    assert (previous / "vocabulary.safetensors").read_bytes() == first


@pytest.mark.parametrize("text", ["epochs: 3\n", "version: 1\nmodel: org/name\n"])
def test_a_users_own_experiment_file_is_not_taken_for_a_trainings(cli, tiny, prompts, tmp_path, text):
    put(out := tmp_path / "out", {"experiment.yaml": text})
    code, _, error = cli("train", "medusa", "--model", tiny(), "--prompts", prompts, "--out", out)
    assert code == 2 and "experiment.yaml, which outrider did not write" in error
    assert [path.name for path in out.iterdir()] == ["experiment.yaml"]


def test_a_link_to_another_folders_store_leaves_its_artifacts_where_they_are(tmp_path):
    with closing(sqlite3.connect(store := tmp_path / "mlflow.db")) as db, db:
        db.executescript(
            "create table experiments as select 1 experiment_id, 'file:///old/artifacts' artifact_location;"
            "create table runs as select 'a' run_uuid, 1 experiment_id, 'file:///old/artifacts/a' artifact_uri;"
            "create table tags as select 'a' run_uuid, 'mlflow.source.name' key, 'outrider' value;"
            "create table trace_tags (value);"
        )
    (linked := tmp_path / "linked").mkdir()
    (linked / "mlflow.db").symlink_to(store)
    before = store.read_bytes()
    relocate(linked)
    assert store.read_bytes() == before
    relocate(tmp_path)
    assert store.read_bytes() != before


def test_training_in_a_ray_jobs_folder_keeps_all_its_files_outside(cli, tiny, prompts, tmp_path, monkeypatch):
    (job := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0").mkdir(parents=True)
    monkeypatch.chdir(job)
    monkeypatch.setenv("HOME", str(tmp_path))
    flags = ["--model", tiny(), "--draft", tiny(seed=1), "--prompts", prompts, "--max-tokens", 4, "--out", "out"]
    assert cli("train", "draft-vocab-trimming", *flags)[0] == 0 and not any(job.iterdir())
    assert {"text.jsonl", "experiment.yaml"} < everything(tmp_path / "outrider-results/out").keys()


def test_an_oracle_replaces_no_file_of_the_users(cli, tmp_path):
    put(tmp_path, {"prompts.jsonl": "mine"})
    assert "already has prompts.jsonl" in cli("train", "oracle", "--out", tmp_path)[2]
    assert [cli("train", "oracle", "--out", tmp_path / "own")[0] for _ in range(2)] == [0, 0]
