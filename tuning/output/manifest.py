"""A folder's manifest: the name and the SHA-256 of each file that outrider wrote there."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from outrider.platform.core.errors import InputError
from outrider.platform.core.files import refuse_newer_version, write_atomically
from outrider.tuning.output import names

MANIFEST, FORMAT_VERSION = ".outrider-manifest.json", 1

# A hash of None marks a file from before the folder had a manifest, which the user may or may not have edited.
Manifest = dict[str, str | None]

_FIRST_BYTES = 1 << 16
_JOURNAL_START = b'{"op_code":0,"worker_id":'
_EXPERIMENT_LINE = re.compile(rb"^(model: \W?[0-9a-f]{16}|kind: \W?denoiser from scratch)\W?\r?$", re.MULTILINE)
_SWEEP_STUDY = re.compile(rb'[^\n]*"study_name":"sweep"[^\n]*\n([^\n]*\Z|[^\n]*"user_attr":\{"sweep":)')


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.exists():
        return dict.fromkeys(infer_written_files(folder))
    try:
        values = json.loads(path.read_bytes())
        version, files = int(values["version"]), dict(values["files"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged. Delete it, which loses no results.") from None
    refuse_newer_version(path, version, FORMAT_VERSION)
    return files


def write_manifest(path: Path, manifest: Manifest) -> None:
    write_atomically(path, json.dumps({"version": FORMAT_VERSION, "files": dict(sorted(manifest.items()))}, indent=1))


def file_hash(path: Path) -> str | None:
    """The SHA-256 of a regular file, or None for anything else. A link is the user's, whatever it points to."""
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def infer_written_files(folder: Path) -> list[str]:
    """Which files outrider wrote in a folder that has no manifest, such as one from release 0.1.0.

    The answer is inferred from the folder's contents, so a replaced file among these is moved aside, never deleted.
    """
    found: list[str] = []
    if results := _saved_results(folder / names.RESULTS):
        found += [name for name in names.RESULT_FILES[results["kind"]] if name != names.BEST or results.get("best")]
        found += [names.VLLM] if results.get("vllm") else []
    elif " · outrider</title>".encode() in first_bytes(folder / names.PAGE):
        found += names.REPORT_FILES["sweep"]
    if first_bytes(folder / names.JOURNAL) and is_sweep_journal(folder / names.JOURNAL):
        found += [names.TRIALS, *(path.name for path in folder.glob(names.plugin_copy_name("*")))]
    if is_experiment(folder / names.EXPERIMENT):
        found += [*names.DENOISER_FILES, *(name for files in names.CALIBRATION_FILES.values() for name in files)]
    elif b'"outrider_oracle"' in first_bytes(folder / "config.json"):
        found += names.DENOISER_FILES
    return [name for name in found if (folder / name).is_file() and not (folder / name).is_symlink()]


def is_experiment(path: Path) -> bool:
    """Whether the file holds a training's fingerprints. A user's own settings file may well have the same name."""
    return bool(_EXPERIMENT_LINE.search(first_bytes(path)))


def is_sweep_journal(path: Path) -> bool:
    """Whether the file is the Optuna journal of a sweep, even one that was killed in its first write."""
    start = first_bytes(path)
    if b"\n" not in start:
        return path.is_file() and _JOURNAL_START.startswith(start[: len(_JOURNAL_START)])
    return bool(_SWEEP_STUDY.match(start))


def first_bytes(path: Path) -> bytes:
    """The start of a file, which is enough to tell its format. It is empty if there is no such file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_FIRST_BYTES)


def _saved_results(path: Path) -> dict[str, Any] | None:
    if b'"requests_sha256"' not in first_bytes(path):
        return None
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None
    return values if isinstance(values, dict) and values.get("kind") in ("bench", "sweep") else None
