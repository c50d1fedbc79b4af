"""A function of the user's own that scores replies, named as FILE.py:FUNCTION."""

import inspect
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider.platform.core.errors import InputError, first_line

ScoreFunction = Callable[[str, str, str | None], Any]  # given the prompt, the reply and the reference

_MODULE = "_outrider_scorer"


def is_function_name(name: str) -> bool:
    file, _, attribute = name.rpartition(":")
    return file.endswith(".py") and bool(attribute)


@dataclass(frozen=True)
class FunctionFile:
    """A scoring function's name and its file's source code, with which an actor can run it on any node."""

    file: str
    attribute: str
    path: Path
    source: bytes = field(repr=False)

    @classmethod
    def read(cls, name: str) -> "FunctionFile":
        file, _, attribute = name.rpartition(":")
        if not (path := Path(file).resolve()).is_file():
            raise InputError(f"The scorer's file {file} does not exist.")
        with _loading(file):
            return cls(file, attribute, path, path.read_bytes())

    def check(self) -> None:
        """Checks that the file compiles and names the function. The file is not run, since it may load a model."""
        with _loading(self.file):
            names = self._compile().co_names
        if self.attribute not in names and not re.search(rb"import\s*\*", self.source):
            raise _missing(self.file, self.attribute)

    def load(self) -> ScoreFunction:
        if (folder := str(self.path.parent)) not in sys.path:
            sys.path.append(folder)  # so that it can import its neighbours, as a script can
        module = sys.modules[_MODULE] = types.ModuleType(_MODULE)  # where a dataclass will look for it
        module.__file__ = str(self.path)
        with _loading(self.file):
            exec(self._compile(), vars(module))
        if not callable(function := getattr(module, self.attribute, None)):
            raise _missing(self.file, self.attribute)
        if _takes(function, 3):
            return function
        if _takes(function, 2):
            return lambda prompt, reply, reference: function(prompt, reply)
        raise InputError(
            f"The scorer {self.file}:{self.attribute} must take two or three arguments: prompt, reply and reference."
        )

    def _compile(self) -> types.CodeType:
        return compile(self.source, self.file, "exec", dont_inherit=True)


def describe_exception(error: BaseException, file: str) -> str:
    """The exception in one line, with its line number in the user's file, since the user sees no traceback."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {first_line(error)}" + (f" (line {lines[-1]})" if lines else "")


@contextmanager
def _loading(file: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # standard output is for results
            yield
    except (Exception, SystemExit) as error:
        raise InputError(f"The scorer's file {file} failed to load: {describe_exception(error, file)}") from None


def _missing(file: str, attribute: str) -> InputError:
    return InputError(f"{file} has no function {attribute!r}. Define {attribute}(prompt, reply, reference).")


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[""] * count)
    except (TypeError, ValueError):
        return False
    return True
