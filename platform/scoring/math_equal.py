"""Whether two LaTeX expressions are equal, as math-verify judges.

math-verify runs in a process of its own. Its time limits need the main thread, which a server's searches do not have,
and a thread cannot be stopped in the middle of working out 9^9^9^9.
"""

import atexit
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

from outrider.platform.core.errors import OutriderError

_CPU_SECONDS = 2.0  # for one comparison. Wall-clock time would make the verdict depend on the machine's load
_MEMORY_BYTES = 1 << 30


class _MathVerifyProcess:
    """The process that runs math-verify. It starts on first use, and again after a comparison has run out of time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def compare(self, first: str, second: str) -> bool | None:
        """Whether the two formulas are equal, or None if the comparison took too long."""
        with self._lock:
            verdict = ""
            try:
                process = self._process if self._process and self._process.poll() is None else self._start()
                assert process.stdin and process.stdout
                with suppress(BrokenPipeError):
                    print(json.dumps([first, second]), file=process.stdin, flush=True)
                    verdict = process.stdout.readline()
            finally:
                if not verdict:  # after an interrupt too, or the next comparison would get this one's verdict
                    self.close()
        return json.loads(verdict) if verdict else None

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> subprocess.Popen[str]:
        self.close()
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        if not (process.stdout and process.stdout.readline()):
            raise OutriderError("math-verify, which compares formulas, did not start. Run: pip install math-verify")
        return process


_checker = _MathVerifyProcess()
_compare = lru_cache(4096)(_checker.compare)
atexit.register(_checker.close)


def math_equal(first: str, second: str) -> bool:
    """Whether two formulas are equal. A formula that is too costly to evaluate equals nothing.

    Each formula is first compared with a constant. That result is cached, so a costly formula times out only once.
    """
    return all(_compare("0.5", each) is not None for each in (first, second)) and bool(_compare(first, second))


def _serve() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    def compare(*formulas: str) -> bool:
        config = [LatexExtractionConfig(boxed_match_priority=0)]
        first, second = (parse(f"\\boxed{{{each}}}", config, parsing_timeout=0) for each in formulas)
        return verify(first, second, timeout_seconds=0)

    logging.disable()
    with suppress(ValueError, OSError):  # not every system allows it
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    verdicts, sys.stdout = sys.stdout, sys.stderr
    compare(r"\frac{\sqrt{2}}{2} + x^2", "1")  # so that no comparison is charged for the late imports
    print("ready", file=verdicts, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # with no handler, its signal ends the process
        print(json.dumps(compare(*json.loads(line))), file=verdicts, flush=True)


if __name__ == "__main__":
    _serve()
