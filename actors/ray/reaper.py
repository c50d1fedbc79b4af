"""A process that clears up after an embedded Ray whose driver was killed outright.

Most of Ray dies with its driver, but its folder would stay, and its agents would keep waiting for the head.
This file is also the script that the reaper runs, so it imports nothing of outrider's.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil  # importing Ray puts a copy on the path

_GRACE_S = 2  # for the rest of Ray to stop writing to the folder


class Reaper:
    """Starts the reaper process, which acts only if this process ends without calling `stop`."""

    def __init__(self, folder: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-S", __file__, folder],
            env=os.environ | {"PYTHONPATH": str(Path(psutil.__file__).parent.parent)},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # out of reach of signals sent to the driver's process group
        )

    def watch_children_of(self, pid: int) -> None:
        for child in psutil.Process(pid).children():
            print(child.pid, file=self._process.stdin, flush=True)

    def stop(self) -> None:
        with self._process:
            self._process.kill()


def _clear_up(folder: str, pids: Iterable[str]) -> None:
    """`pids` is a pipe from the driver, so the first loop ends only when the driver does."""
    watched = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            watched.append(psutil.Process(int(pid)))
    for process in watched:
        with suppress(psutil.NoSuchProcess):
            process.kill()  # psutil refuses if the number has since gone to another process
    time.sleep(_GRACE_S)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clear_up(sys.argv[1], sys.stdin)
