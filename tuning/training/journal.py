"""A run's metrics on disk, a JSON line for each step. It is also how workers tell the driver of their progress."""

import json
from pathlib import Path

from outrider.platform.format_version import refuse_newer_version
from outrider.tuning.training.saving import whole_lines

FORMAT_VERSION = 1

Steps = dict[int, dict[str, float]]


class Journal:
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
