"""Files that survive a kill at any moment."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from outrider.platform.errors import InputError
from outrider.platform.format_version import refuse_newer_version

T = TypeVar("T")


def save_atomically(contents: Any, path: Path) -> None:
    partial = path.with_suffix(".partial")  # one name, so that kills leave at most one behind
    with partial.open("wb") as file:
        torch.save(contents, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def whole_lines(path: Path) -> list[bytes]:
    """The lines of a file that is appended to. One that a kill left unfinished is cut off."""
    with path.open("a+b") as file:
        file.seek(0)
        data = file.read()
        file.truncate(end := data.rfind(b"\n") + 1)
    return data[:end].splitlines()


def read_rows(path: Path, version: int, parse: Callable[[Any], T]) -> Iterator[T]:
    """What the target wrote, from a JSON line for each prompt."""
    for number, line in enumerate(whole_lines(path), 1):
        where = f"{path}, line {number}"
        try:
            row = json.loads(line)
            parsed = parse(row) if row["version"] == version else None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{where} is damaged. Delete that line, and the target will write it again.") from None
        refuse_newer_version(where, row["version"], version)
        if parsed is None:
            raise InputError(f"{where} has format version {row['version']}, and this outrider reads {version}.")
        yield parsed
