"""Output at a local or a remote address: the journal, the one writer, and what survives a kill."""

import secrets
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.core.files import write_atomically
from outrider.platform.data.uris import redacted, resolve_relative_to
from outrider.tuning.output import open_for_reading, open_output, remote
from outrider.tuning.output.remote import RemoteStore
from tests.support.outputs import address, file_size_limit  # noqa: F401
from tests.support.paths import ROOT

HOLDER = """
import sys
from outrider.tuning.output import remote as lease, open_output
lease.HEARTBEAT_S, lease.EXPIRY_S = 0.1, 1
with open_output(sys.argv[1]) as out:
    for n in range(10**6):
        out.journal().append_logs([{"n": n}, {"n": n}])
        print(n, flush=True)
"""


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(remote, "HEARTBEAT_S", 0.1)


@pytest.fixture
def move(monkeypatch, tmp_path):
    """Makes the test go on as another machine, which shares no lock with this one."""
    return lambda: monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path / secrets.token_hex(4)))


@contextmanager
def holder(address):  # noqa: F811
    """Another process, which has made three appends and goes on."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER, address], cwd=ROOT, **pipes) as process:
        try:
            assert [process.stdout.readline() for _ in range(3)][-1] == "2\n"
            yield process
        finally:
            process.kill()


def numbers(address):  # noqa: F811
    with open_for_reading(address) as folder:
        return [log["n"] for log in JournalFileBackend(str(folder / "study.journal")).read_logs(0)]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def test_a_study_and_its_files_resume_from_the_address_alone(address, move):  # noqa: F811
    for _ in range(2):
        with open_output(address) as out:
            study = optuna.create_study(storage=JournalStorage(out.journal()), study_name="s", load_if_exists=True)
            study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=2)
            write_atomically(out.folder / "plots" / f"{len(study.trials)} é.gz", b"\xff")
            out.upload("plots")
            trials = study.trials
        move()
    with open_for_reading(out.address) as folder:
        stock = JournalStorage(JournalFileBackend(str(folder / "study.journal")))
        assert optuna.load_study(study_name="s", storage=stock).trials == trials
        assert contents(folder / "plots") == {"2 é.gz": b"\xff", "4 é.gz": b"\xff"}


def test_an_upload_sends_changes_and_removals_only(s3):
    with open_output(s3.address("a")) as out:
        for name in ("kept", "changed", "gone", ".partial"):
            write_atomically(out.folder / "in" / name, "x" * 1000)
        (out.folder / "scratch").write_text("x")
        out.upload("in")
    with open_output(s3.address("a")) as out:
        s3.uploads.clear()
        (out.folder / "in/changed").write_text("y" * 1000)
        (out.folder / "in/gone").unlink()
        out.upload("in")
    assert s3.uploads.count(1000) == 1 and not out.folder.exists()
    with open_for_reading(out.address) as folder:
        assert contents(folder) == {"in/kept": b"x" * 1000, "in/changed": b"y" * 1000}


def test_traffic_is_in_proportion_to_the_appends(s3):
    with open_output(s3.address("a")) as out:
        for n in range(60):
            out.journal().append_logs([{"n": n, "pad": "x" * 10_000}])
        assert numbers(out.address) == list(range(60))
    journal = s3.read("a/study.journal")
    assert journal.count(b"\n") == 60 and sum(s3.uploads) < 4 * len(journal)
    assert not RemoteStore(out.address).sizes(".outrider")


def test_a_live_writer_is_respected_and_a_killed_one_is_not_waited_for(address, monkeypatch):  # noqa: F811
    monkeypatch.setattr(remote, "EXPIRY_S", 3600)
    with holder(address) as process:
        with pytest.raises(InputError, match="Another run"), open_output(address):
            pass
        process.kill()
        returned = 3 + len(process.stdout.readlines())
    with open_output(address) as out:
        kept = [log["n"] for log in out.journal().read_logs(0)]
        out.journal().append_logs([{"n": -1}])
    assert kept in ([n // 2 for n in range(2 * count)] for count in (returned, returned + 1))
    assert numbers(address) == [*kept, -1]


def test_a_writer_elsewhere_is_respected_until_it_falls_silent_and_then_stops(s3, move, monkeypatch):
    address = s3.address("a")  # noqa: F811
    with holder(address) as process:
        move()
        with pytest.raises(InputError, match="Another run"), open_output(address):
            pass
        process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(remote, "EXPIRY_S", 1)
        with open_output(address) as out:
            kept = [log["n"] for log in out.journal().read_logs(0)]
            out.journal().append_logs([{"n": -1}])
            process.send_signal(signal.SIGCONT)
            printed, error = process.communicate(timeout=60)
            assert "no longer holds" in error and len(kept) >= 2 * (3 + len(printed.split()))
            assert numbers(address) == [*kept, -1]
    assert numbers(address) == [*kept, -1]


def test_of_writers_that_start_together_at_most_one_is_let_in(s3):
    leases, admitted = [remote.WriterLease(RemoteStore(s3.address("a")), name) for name in "abc"], []

    def contend(own):
        try:
            own.acquire("")
            admitted.append(own)
        except InputError:
            own.release()

    threads = [threading.Thread(target=contend, args=[own]) for own in leases]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    for own in admitted:
        own.release()
    assert len(admitted) <= 1


def test_a_file_that_is_deleted_while_it_is_read_is_absent(s3):
    store = RemoteStore(s3.address("a"))
    store.put("beat", b"1")

    def delete_once():
        s3.before_get = lambda: None
        store.delete("beat")

    s3.before_get = delete_once
    assert store.get("beat") is None


def test_a_late_append_of_a_revoked_writer_is_written_over(s3):
    for name, line in {"000000/0": 1, "000000/8": 7, "000001/8": 2}.items():
        s3.write(f"a/{remote._APPENDS}/{name}", b'{"n":%d}\n' % line)
    assert numbers(s3.address("a")) == [1, 2]
    s3.write(f"a/{remote._APPENDS}/000001/99", b'{"n":3}\n')
    with pytest.raises(InputError, match="was deleted"):
        numbers(s3.address("a"))


def test_an_append_that_the_store_refuses_leaves_no_trace(s3):
    with open_output(s3.address("a")) as out:
        s3.refusing = True
        with pytest.raises(OutriderError, match="Cannot write to s3://"):
            out.journal().append_logs([{"n": 0}])
        s3.refusing = False
        out.journal().append_logs([{"n": 1}])
    assert numbers(out.address) == [1]


def test_a_file_system_with_folders_gets_files_by_renaming():
    store = RemoteStore("mock:///runs")
    for data in (b"old", b"newer"):
        store.put("in/a", data)
    assert store.sizes() == {"in/a": 5} and store.get("in/a") == b"newer" and store.get("in/b") is None


def test_an_append_torn_at_any_byte_is_dropped_whole(tmp_path):
    journal = tmp_path / "study.journal"
    with open_output(tmp_path) as out:
        out.journal().append_logs([{"n": 0}])
        first = journal.stat().st_size
        out.journal().append_logs([{"n": 1, "a": {}}, {"n": 2}])
    whole = journal.read_bytes()
    (tmp_path / "study.journal.lock").symlink_to(journal)
    for cut in range(first, len(whole)):
        journal.write_bytes(whole[:cut])
        with open_output(tmp_path) as out:
            out.journal().append_logs([{"n": 9}])
        assert numbers(tmp_path) == [0, 9]
    assert not (tmp_path / "study.journal.lock").is_symlink()
    journal.write_bytes(whole[3:])
    with pytest.raises(InputError, match="line 1 is damaged"), open_output(tmp_path) as out:
        out.journal()


def test_a_full_disk_corrupts_nothing(tmp_path):
    with open_output(tmp_path) as out:
        out.journal().append_logs([{"n": 0}])
        write_atomically(tmp_path / "best.yaml", "old")
        with file_size_limit(20), pytest.raises(OutriderError, match="Cannot write"):
            out.journal().append_logs([{"n": 1}, {"n": 2}])
        with file_size_limit(20), pytest.raises(OSError, match="too large"):
            write_atomically(tmp_path / "best.yaml", "new" * 10)
        out.journal().append_logs([{"n": 3}])
    assert numbers(tmp_path) == [0, 3] and (tmp_path / "best.yaml").read_text() == "old"
    assert not list(tmp_path.glob(".best*"))


def test_results_leave_a_ray_jobs_folder(tmp_path, monkeypatch, caplog):
    job = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_0"
    job.mkdir(parents=True)
    monkeypatch.chdir(job)
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in ("runs/a", job / "runs/a", "../../runs/a", f"file://{job}/runs/a"):
        with open_output(path) as out, open_for_reading(path) as folder:
            assert out.address == str(folder) == str(tmp_path / "outrider-results/runs/a")
    assert out.address in caplog.text and not any(job.iterdir())
    with open_output("~/elsewhere") as out:
        assert out.folder == tmp_path / "elsewhere"


def test_bad_addresses_are_bad_input_and_show_no_secret(s3, tmp_path):
    (tmp_path / "file").touch()
    with open_output(s3.address("a", login="me:hush@")) as out:
        assert out.address == s3.address("a")
    s3.refusing = True
    bad = [tmp_path / "file", "nope://me:hush@host/a", s3.address("a", "me:hush@"), s3.address("a", "me:hush/x@")]
    for opener in (open_output, open_for_reading):
        for path in bad:
            with pytest.raises(InputError) as caught, opener(path):
                pass
            assert "hush" not in str(caught.value)
    s3.refusing = False
    with pytest.raises(InputError, match="nothing in"), open_for_reading(s3.address("b")):
        pass


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("s3://key:se/c?r@et@bucket/a", "s3://bucket/a"),
        ("s3://bucket/a@b?token=x&region=r", "s3://bucket/a@b?region=r"),
        ("s3://bucket?endpoint_override=http://me:x@host:9", "s3://bucket?endpoint_override=http://host:9"),
        ("abfss://box@account.example/a?sig=x", "abfss://box@account.example/a"),
        ("https://token@host:5000/", "https://host:5000/"),
        ("postgresql+psycopg://me:x@host/db?password=x", "postgresql+psycopg://host/db"),
        ("runs/a?b@c", "runs/a?b@c"),
    ],
)
def test_an_address_is_shown_without_its_credentials(address, shown):  # noqa: F811
    assert redacted(address) == shown


def test_an_address_in_a_file_is_relative_to_that_file():
    found = [resolve_relative_to(Path("in/sweep.yaml"), address) for address in ("a", "/a", "~/a", "s3://b/a")]  # noqa: F811
    assert found == ["in/a", "/a", str(Path.home() / "a"), "s3://b/a"]
