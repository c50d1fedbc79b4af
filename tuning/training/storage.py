"""Files that survive a kill at any moment.

A run's metrics on disk, a JSON line for each step. It is also how workers tell the driver of their progress.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from outrider.platform.core.errors import InputError
from outrider.platform.core.files import atomic_path, refuse_newer_version

T = TypeVar("T")


def save_atomically(contents: Any, path: Path) -> None:
    with atomic_path(path, only_writer=True) as partial, partial.open("wb") as file:
        torch.save(contents, file)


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


FORMAT_VERSION = 1

Steps = dict[int, dict[str, float]]


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._read = 0  # bytes

    def recover(self) -> None:
        """Makes it fit to append to after a kill. What it holds by now is no longer news."""
        whole_lines(self._path)
        self.news()

    def append(self, step: int, metrics: dict[str, float]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps({"version": FORMAT_VERSION, "step": step, "metrics": metrics}) + "\n")

    def news(self) -> Steps:
        """The steps that were appended since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        rows = [json.loads(line) for line in lines]
        for row in rows:
            refuse_newer_version(self._path, row["version"], FORMAT_VERSION)
        return {row["step"]: row["metrics"] for row in rows}
