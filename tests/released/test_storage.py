"""The examples themselves: small, whole, and with nothing of the machine that wrote them."""

import io
import re
import sqlite3
import subprocess
import zipfile
import zlib
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.released.storage import PLACEHOLDER, RELEASES, read_manifest, restore, sha256, store, stored_files

ABSOLUTE_PATH = re.compile(r"(?<![\w.])/(?:home|Users|root|tmp|var|usr|opt|mnt|work|private)/|file:///|sqlite:////")
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def text_in(name, data):
    """The printable text in a file, with that which its format compresses."""
    if name.endswith(".parquet"):
        table = pq.read_table(io.BytesIO(data))
        return f"{table.to_pylist()} {table.schema.metadata}"
    if name.endswith(".pt"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            data = b"\0".join(member.encode() + b"\0" + archive.read(member) for member in archive.namelist())
    if name.endswith(".pdf"):
        streams = re.findall(rb"FlateDecode(?:(?!endobj).)*?stream\r?\n(.*?)endstream", data, re.DOTALL)
        data += b"\0".join(zlib.decompressobj().decompress(stream) for stream in streams if b"\0" in stream)
    # Weights and pixels hold shorter runs of printable bytes by chance.
    return (b" ".join(re.findall(rb"[ -~]{24,}", data)) if b"\0" in data else data).decode(errors="replace")


def leaks_in(release):
    """The names of the files that hold an absolute path, or the host name of the machine that wrote them."""
    host = read_manifest(release)["host_name_sha256"]
    files = {name: data for name, data, _ in stored_files(release)}
    files |= {path.name: path.read_bytes() for path in release.glob("*.json")}
    leaks = []
    for name, data in files.items():
        text = text_in(name, data)
        words = set(re.findall(r"[\w-]+(?:\.[\w-]+)*", text))
        if ABSOLUTE_PATH.search(text + data.decode("latin-1")) or host in {sha256(word.encode()) for word in words}:
            leaks.append(name)
    return leaks


@each_release
def test_no_example_holds_an_absolute_path_or_the_host_name(release):
    assert leaks_in(release) == []


def test_the_search_for_leaks_looks_inside_each_format(tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "node-7")
    (folder := tmp_path / "project" / "results").mkdir(parents=True)
    pq.write_table(pa.table({"error": ["no /home/me/model " * 50]}), folder / "a.parquet", compression="zstd")
    torch.save({"model": "/home/me/model"}, folder / "b.pt")
    with closing(sqlite3.connect(folder / "c.db")) as database:
        database.executescript(f"create table tags (value); insert into tags values ('node-7'), ('{'x' * 5000}');")
    (folder / "clean.yaml").write_text(f"model: {folder}")
    store(folder.parent, tmp_path / "release", [])
    assert sorted(leaks_in(tmp_path / "release")) == ["results/a.parquet", "results/b.pt", "results/c.db"]


def test_paths_and_their_hashes_follow_a_restored_folder(tmp_path):
    def written_in(folder):
        digest = sha256(f"the model {folder}/model".encode())
        return {f"runs/{digest[:12]}/note": f"{folder}/model has the hash {digest[:16]}"}

    [(name, text)] = written_in(tmp_path / "old").items()
    (path := tmp_path / "old" / name).parent.mkdir(parents=True)
    path.write_text(text)
    store(tmp_path / "old", tmp_path / "release", [f"the model {PLACEHOLDER}/model"])
    restore(tmp_path / "release", new := tmp_path / "new")
    assert {str(path.relative_to(new)): path.read_text() for path in new.rglob("note")} == written_in(new)


@each_release
def test_the_examples_are_small_and_git_ignores_none(release):
    paths = [path for path in release.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in paths) < 2 * 2**20
    if not (Path(__file__).parents[2] / ".git").exists():
        pytest.skip("not a git checkout")
    ignored = subprocess.run(["git", "check-ignore", "--no-index", *paths], cwd=release, capture_output=True, text=True)
    assert (ignored.returncode, ignored.stdout) == (1, "")
