"""Where outrider keeps what it can make again: cost curves, built kernels, converted weights.

The one check that a stored file does not come from a later release.
"""

import os
import secrets
from pathlib import Path

from outrider.platform.core.errors import InputError


def write_atomically(path: Path, contents: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(contents.encode() if isinstance(contents, str) else contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # a failed write names no file, and a failed rename names the partial one
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def cache_dir() -> Path:
    if chosen := os.environ.get("OUTRIDER_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outrider"


def refuse_newer_version(name: object, found: object, newest: int) -> None:
    """`found` is the file's format version, as a number or as text. The caller deals with one that is neither."""
    if (text := str(found)).isdecimal() and float(text) > newest:
        raise InputError(
            f"{name} has format version {text}, and this outrider reads up to {newest}. Upgrade outrider to use it."
        )
