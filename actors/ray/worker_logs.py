"""Copies what the workers of an embedded Ray print to standard error, in place of Ray's log monitor process."""

import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_INTERVAL_S = 1  # whatever wakes on one core stalls the kernels' threads on all of them
_FOR_THE_LOG_MONITOR = re.compile(rb":[a-z_]+:")  # such as `:job_id:1`


@contextmanager
def forwarding_worker_logs(folder: Path) -> Iterator[None]:
    ended = threading.Event()
    thread = threading.Thread(target=_forward, args=(folder, ended), name="outrider-worker-logs", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _forward(folder: Path, ended: threading.Event) -> None:
    read, is_last = Counter[str](), False
    while not is_last:
        is_last = ended.wait(_INTERVAL_S)
        with suppress(OSError), os.scandir(folder) as files:
            for file in files:
                if file.name.startswith("worker-") and file.stat().st_size > read[file.name]:
                    with Path(file).open("rb") as stream:
                        stream.seek(read[file.name])
                        lines = [line for line in stream if line.endswith(b"\n")]
                    read[file.name] += sum(map(len, lines))
                    printed = (line for line in lines if not _FOR_THE_LOG_MONITOR.match(line))
                    sys.stderr.writelines(line.decode(errors="replace") for line in printed)
