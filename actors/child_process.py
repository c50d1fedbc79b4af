"""The command that runs one of outrider's functions in a new Python process, and the words for how that ended."""

import json
import signal
import sys
from collections.abc import Callable


def python_command(function: Callable[[], None], *arguments: object) -> list[str]:
    """The child has this process's `sys.path`, and unbuffered output. `arguments` become its `sys.argv[1:]`.

    Unlike a child of `multiprocessing`, it does not import the user's main module again.
    """
    module, name = function.__module__, function.__name__
    program = f"import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); from {module} import {name}; {name}()"
    return [sys.executable, "-P", "-u", "-c", program, json.dumps(list(map(str, sys.path))), *map(str, arguments)]


def describe_exit(code: int) -> str:
    """A `Popen.returncode` in words, such as "exit status 1" or "signal 9 (Killed)"."""
    return f"exit status {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
