"""Stores a release's working folder in the repository, and restores it as if the release had run in the new place.

A release writes absolute paths, and hashes of text that holds them. Storing replaces the working folder's path with a
placeholder, in both. Restoring does the reverse, and changes nothing else.
"""

import gzip
import hashlib
import json
import os
import shutil
import socket
import sqlite3
from collections.abc import Collection, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import NamedTuple

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/manifest.json"))
PLACEHOLDER = "__WORKING_FOLDER__"
HUB_MODELS = {"example/target": "models/target", "example/draft": "models/draft", "example/denoiser": "models/denoiser"}
_COMPRESS_ABOVE = 4096  # bytes
_HASH_LENGTHS = (64, 16, 12)  # the prefixes of a SHA-256 that releases store


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Relocation:
    """Rewrites text from one working folder to another. `hashed` has each hashed text, with the placeholder in it."""

    def __init__(self, old: str, new: str, hashed: Sequence[str]) -> None:
        self._replacements = {old: new}
        for text in hashed:
            before, after = (sha256(text.replace(PLACEHOLDER, folder).encode()) for folder in (old, new))
            self._replacements |= {before[:length]: after[:length] for length in _HASH_LENGTHS}

    def text(self, text: str) -> str:
        for old, new in self._replacements.items():
            text = text.replace(old, new)
        return text

    def contents(self, data: bytes) -> bytes:
        """Binary files are left alone, since they store the lengths of their strings."""
        try:
            return data if b"\0" in data else self.text(data.decode()).encode()
        except UnicodeDecodeError:
            return data


def store(working_folder: Path, release: Path, hashed: Sequence[str]) -> None:
    """Writes `release/files` and `release/manifest.json`. Equal files are stored once, and large results compressed."""
    relocation = Relocation(str(working_folder), PLACEHOLDER, hashed)
    files, stored_names = {}, {}
    for path in sorted(filter(Path.is_file, working_folder.rglob("*")), key=lambda path: path.stat().st_mtime_ns):
        name = relocation.text(path.relative_to(working_folder).as_posix())
        data = relocation.contents(_dump(path) if path.suffix == ".db" else path.read_bytes())
        if (digest := sha256(data)[:16]) not in stored_names:
            compress = name.startswith("results/") and len(data) > _COMPRESS_ABOVE and path.suffix != ".png"
            stored_names[digest] = name + ".sql" * (path.suffix == ".db") + ".gz" * compress
            (copy := release / "files" / stored_names[digest]).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(gzip.compress(data, mtime=0) if compress else data)
        files[name] = f"{digest} {path.stat().st_mtime:.3f}"
    manifest = {"host_name_sha256": sha256(socket.gethostname().encode()), "hashed": list(hashed), "files": files}
    (release / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


def _dump(path: Path) -> bytes:
    with closing(sqlite3.connect(path)) as database:
        return "\n".join(database.iterdump()).encode()


class StoredFile(NamedTuple):
    name: str  # relative to the working folder
    data: bytes  # of a database, its SQL dump
    modified: float


def read_manifest(release: Path) -> dict:
    return json.loads((release / "manifest.json").read_text())


@cache
def stored_files(release: Path) -> list[StoredFile]:
    """Every file, in the order in which the release last wrote them."""
    contents = {}
    for path in filter(Path.is_file, (release / "files").rglob("*")):
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        contents[sha256(data)[:16]] = data
    records = {name: record.split() for name, record in read_manifest(release)["files"].items()}
    changed = [name for name, (digest, _) in records.items() if digest not in contents]
    assert not changed, f"A release's files must never change. Restore these from git: {changed}"
    return [StoredFile(name, contents[digest], float(modified)) for name, (digest, modified) in records.items()]


def restore(release: Path, working_folder: Path, results: Collection[str] = ()) -> None:
    """Restores the inputs and the named folders of `results/`, with their times of modification."""
    relocation = Relocation(PLACEHOLDER, str(working_folder), read_manifest(release)["hashed"])
    for name, data, modified in stored_files(release):
        if name.startswith("results/") and name.split("/")[1] not in results:
            continue
        (path := working_folder / relocation.text(name)).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".db":
            with closing(sqlite3.connect(path)) as database:
                database.executescript(relocation.contents(data).decode())
        else:
            path.write_bytes(relocation.contents(data))
        os.utime(path, (modified, modified))


def fill_hub_cache(working_folder: Path, hub_cache: Path) -> None:
    """Lays out the example models as huggingface_hub does after a download, so that their ids work offline."""
    for model_id, folder in HUB_MODELS.items():
        repository, revision = hub_cache / f"models--{model_id.replace('/', '--')}", sha256(model_id.encode())[:40]
        snapshot = repository / "snapshots" / revision
        for each in (snapshot, repository / "blobs", repository / "refs"):
            each.mkdir(parents=True)
        (repository / "refs" / "main").write_text(revision)
        for path in (working_folder / folder).iterdir():
            blob = Path(shutil.copy(path, repository / "blobs" / sha256(path.read_bytes())))
            (snapshot / path.name).symlink_to(f"../../blobs/{blob.name}")
