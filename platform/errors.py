"""The two kinds of failure that users see."""

import difflib
from collections.abc import Iterable


class OutriderError(Exception):
    """Work that was asked for properly could not be done."""


class InputError(OutriderError, ValueError):
    """What the user gave cannot be used. The message names the cause and the fix."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    valid = f"Choose from: {', '.join(choices)}." if choices else "There are none to set."
    return InputError(f"Unknown {kind} {name!r}.{hint} {valid}")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
