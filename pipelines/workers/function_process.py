"""Runs a user's reward function in a child process, which can be killed if the function hangs.

A thread would not do: a regular expression or a huge power holds the GIL, and would stop the whole engine.
"""

import faulthandler
import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from outrider.actors.child_process import describe_exit, python_command
from outrider.platform.core.errors import InputError, OutriderError
from outrider.platform.models.reward.scorer import FunctionScorer, ScorerInput, ScorerOutput, ScorerResults
from outrider.platform.scoring.user_functions import FunctionFile

_EXIT_WAIT_S = 2  # for a child that is ending by itself
_STDERR = 2


class ScorerTimeoutError(OutriderError):
    """A scorer has made no progress for `scorer_timeout_s`."""

    @classmethod
    def of(cls, name: str, timeout_s: float) -> "ScorerTimeoutError":
        return cls(f"The scorer {name} gave no result in {timeout_s:g} s. If it needs longer, raise scorer_timeout_s.")


class FunctionProcess:
    """A reward function in its child process. A child that has hung or died is replaced at the next call."""

    _connection: Connection

    def __init__(self, function: FunctionFile, timeout_s: float) -> None:
        """Raises `InputError` if the function's file does not load. Loading has no time limit."""
        self._function, self._timeout_s = function, timeout_s
        self._name = f"{function.path.name}:{function.attribute}"
        self._start()

    def score(self, inputs: Sequence[ScorerInput]) -> ScorerResults:
        """Scores the inputs in order. The results end early, at the first that is a `ScorerTimeoutError`."""
        results = ScorerResults()
        for each in inputs:
            results.append(self._score(each))
            if isinstance(results[-1], ScorerTimeoutError):
                break
        return results

    def reset(self) -> None:
        """A function has no prefix cache."""

    def _score(self, input: ScorerInput) -> ScorerOutput | OutriderError:
        if self._connection.closed or self._connection.poll():  # an idle child sends nothing, so it has died
            self._kill()
            self._start()
        started = time.monotonic()
        try:
            self._connection.send(input)
            if self._connection.poll(self._timeout_s + _EXIT_WAIT_S):
                return self._connection.recv()
        except (EOFError, OSError):
            pass
        except BaseException:  # after Ctrl-C, the late reply would be taken for the next input's
            self._kill()
            raise
        ending = self._kill()
        if time.monotonic() - started >= self._timeout_s:
            return ScorerTimeoutError.of(self._name, self._timeout_s)
        return OutriderError(f"The scorer {self._name} failed: its process ended with {ending}.")

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                python_command(run_child, theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # standard output is for results
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a server goes on scoring after Ctrl-C, until its replies have finished
            )
        self._finalizer = weakref.finalize(self, _stop, self._child, self._connection, _EXIT_WAIT_S)
        try:
            self._connection.send((self._function, self._timeout_s))
            if error := self._connection.recv():
                raise error
        except (EOFError, OSError):
            problem = f"failed to load: its process ended with {self._kill()}."
            raise InputError(f"The scorer's file {self._function.file} {problem}") from None
        except BaseException:
            self._kill()
            raise

    def _kill(self) -> str:
        """Kills the child and any programs that it has started. Returns how the child ended."""
        if self._finalizer.detach():
            _stop(self._child, self._connection, 0)
        return describe_exit(self._child.returncode)


def _stop(child: subprocess.Popen[bytes], connection: Connection, wait_s: float) -> None:
    connection.close()  # at which an idle child exits, and so flushes the files that the function has open
    if wait_s:
        with suppress(subprocess.TimeoutExpired):
            child.wait(wait_s)
    if child.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def run_child() -> None:
    """The child's program. It answers with the error of loading or None, and then with a result for each input."""
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    del sys.argv[1:]
    connection = Connection(descriptor)
    function, timeout_s = connection.recv()
    try:
        scorer = FunctionScorer(function)
    except InputError as error:
        connection.send(error)
        return
    with suppress(EOFError, OSError):
        connection.send(None)
        while True:
            input = connection.recv()
            # This timer needs no GIL. It prints where the function hangs, and ends a child whose parent has died.
            faulthandler.dump_traceback_later(timeout_s, exit=True)
            [result] = scorer.score([input])
            faulthandler.cancel_dump_traceback_later()
            connection.send(result)
