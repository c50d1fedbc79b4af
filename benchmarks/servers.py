"""Starts `outrider serve` for the benchmarks."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

NAME = "served"


@contextmanager
def outrider_server(*flags: str) -> Iterator[tuple[str, int]]:
    """Yields the server's URL and its process id."""
    command = [sys.executable, "-m", "outrider", "serve", "--name", NAME, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://{process.stdout.readline().split('//')[1].strip()}", process.pid
        finally:
            process.terminate()
