"""Runs one call in a child process that can be paused at any instruction.

A training step takes seconds, so a thread that paused between steps would keep the cores from a new request.
"""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from outrider.actors.child_process import describe_exit, python_command
from outrider.platform.core.errors import OutriderError

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_STDERR = 2


class PausableProcess(Generic[T]):
    """A call that starts at once. On Linux the child is killed when the thread that started it ends."""

    def __init__(self, call: Callable[[], T], folder: Path) -> None:
        """The call and its result pass through files in `folder` that have no names."""
        self._result = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`close` closes it)
        with tempfile.TemporaryFile(dir=folder) as pickled:
            pickle.dump(call, pickled)
            pickled.seek(0)
            self._child = subprocess.Popen(
                python_command(run_child, self._result.fileno(), os.getpid()),
                stdin=pickled,
                stdout=_STDERR,
                pass_fds=[self._result.fileno()],
                process_group=0,  # out of the reach of Ctrl-C. The system ends a stopped group whose parent has died
                umask=0o077,
                env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            )
        self.pid = self._child.pid

    def pause(self) -> None:
        self._child.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._child.send_signal(signal.SIGCONT)

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def result(self) -> T:
        """Waits for the call's value. Raises if the child failed, which then has printed its traceback."""
        code = self._child.wait()
        self._result.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):
            return pickle.load(self._result)
        raise OutriderError(f"The training process ended with {describe_exit(code)}.")

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        self._result.close()


def run_child() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with suppress(OSError):  # if memory runs out, the system then kills this process and not the server
            Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getppid() == parent:
        value = pickle.load(sys.stdin.buffer)()
        with os.fdopen(descriptor, "wb") as result:
            pickle.dump(value, result)
