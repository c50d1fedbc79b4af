"""Training files that survive a kill at any moment: torch files, and JSON lines that are only appended to."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from outrider.platform.core.errors import InputError
from outrider.platform.core.files import atomic_path, refuse_newer_version

T = TypeVar("T")
MetricsByStep = dict[int, dict[str, float]]

METRICS_FORMAT_VERSION = 1


def save_atomically(contents: Any, path: Path) -> None:
    with atomic_path(path, only_writer=True) as partial, partial.open("wb") as file:
        torch.save(contents, file)


def append_row(path: Path, version: int, row: Mapping[str, Any], separators: tuple[str, str] | None = None) -> None:
    with path.open("a") as file:
        file.write(json.dumps({"version": version, **row}, separators=separators) + "\n")


def read_rows(path: Path, version: int, parse: Callable[[Any], T]) -> Iterator[T]:
    """Parses a file that has a JSON line for each prompt that the target has answered."""
    for number, line in enumerate(_complete_lines(path), 1):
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


class MetricsLog:
    """A run's metrics.jsonl, with a line for each step. The driver reads it to follow the workers' progress."""

    def __init__(self, folder: Path) -> None:
        self._path, self._bytes_read = folder / "metrics.jsonl", 0

    def recover(self) -> None:
        """Drops a line that a kill left unfinished, and marks all the other lines as read."""
        _complete_lines(self._path)
        self.read_new()

    def append(self, step: int, metrics: dict[str, float]) -> None:
        append_row(self._path, METRICS_FORMAT_VERSION, {"step": step, "metrics": metrics})

    def read_new(self) -> MetricsByStep:
        """Returns the steps that were appended since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._bytes_read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._bytes_read += sum(map(len, lines))
        rows = [json.loads(line) for line in lines]
        for row in rows:
            refuse_newer_version(self._path, row["version"], METRICS_FORMAT_VERSION)
        return {row["step"]: row["metrics"] for row in rows}


def _complete_lines(path: Path) -> list[bytes]:
    """Returns the file's lines, after cutting from the file a last line that a kill left unfinished."""
    with path.open("a+b") as file:
        file.seek(0)
        data = file.read()
        file.truncate(end := data.rfind(b"\n") + 1)
    return data[:end].splitlines()
