"""A folder's manifest: the name and the SHA-256 of each file that outrider wrote there."""

import hashlib
import json
from pathlib import Path

from outrider.platform.errors import InputError
from outrider.platform.files import write_atomically
from outrider.platform.format_version import refuse_newer_version
from outrider.tuning.output.unrecorded import unrecorded_files

MANIFEST, FORMAT_VERSION = ".outrider-manifest.json", 1

# A hash of None marks a file from before the folder had a manifest, which the user may or may not have edited.
Manifest = dict[str, str | None]


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.exists():
        return dict.fromkeys(unrecorded_files(folder))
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
