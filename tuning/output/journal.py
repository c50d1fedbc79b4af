"""Optuna's journal file, with appends that survive a kill or a full disk whole or not at all."""

import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from optuna.storages.journal import JournalFileBackend

from outrider.platform.core.errors import InputError
from outrider.platform.data.uris import reporting_io_errors

# Within an append, lines end in a space, which JSON ignores. So only a whole append ends in _END.
_BETWEEN, _END = b" \n", b"}\n"


class StudyJournal(JournalFileBackend):
    """A sweep's journal. It takes no file lock, since a folder has one writer. `upload` gets each offset and append."""

    def __init__(self, path: Path, upload: Callable[[int, bytes], None] | None = None) -> None:
        self._path, self._upload = path, upload
        self._appending = threading.Lock()
        with reporting_io_errors(path, "write to"):
            super().__init__(str(path))
            path.with_name(f"{path.name}.lock").unlink(missing_ok=True)  # Optuna's own, which its tools would wait for
            os.truncate(path, _whole_length(path))

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        if not logs:
            return
        data = _BETWEEN.join(json.dumps(log, separators=(",", ":")).encode() for log in logs) + b"\n"
        with self._appending, reporting_io_errors(self._path, "write to"):
            offset = self._path.stat().st_size
            try:
                with self._path.open("ab") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                if self._upload:
                    self._upload(offset, data)
            except BaseException:
                os.truncate(self._path, offset)
                raise


def _whole_length(path: Path) -> int:
    """The bytes up to the end of the last whole append. Damage before that is refused, not dropped."""
    length = position = 0
    damaged = None
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            position += len(line)
            try:
                json.loads(line)
            except ValueError:
                damaged = damaged or number
                continue
            if line.endswith(_END):
                if damaged:
                    raise InputError(f"{path}, line {damaged} is damaged. Restore the file, or give another --out.")
                length = position
    return length
