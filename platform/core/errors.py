"""The two kinds of failure that users see."""

import difflib
import traceback
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath

PLUGIN_MODULE = "_outrider_plugin_"  # how the names of their modules begin
_MOST_LISTED = 12
_LONGEST_NAME = 256  # that is compared with the choices, since a request may bring megabytes


class OutriderError(Exception):
    """Work that was asked for properly could not be done."""


class InputError(OutriderError, ValueError):
    """What the user gave cannot be used. The message names the cause and the fix.

    An error about a setting carries the keys that lead to it, outermost first, and the value if that is known.
    From those, `files.located` finds its line.
    """

    def __init__(self, message: str, *, key: tuple[Hashable, ...] = (), value: object = ...) -> None:
        super().__init__(message)
        self.key, self.value = key, value


@contextmanager
def under_setting(*key: Hashable) -> Iterator[None]:
    """Marks an InputError from the block as being about this setting, or one inside it."""
    try:
        yield
    except InputError as error:
        error.key = (*key, *error.key)
        raise


def unknown_name_error(
    kind: str, name: Hashable, known: Iterable[str], *, value: object = ..., listed_by: str = ""
) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is. `value` is what it was set to.

    Many names are not printed if one of them is near, or if the command `listed_by` prints them.
    """
    choices = sorted(known)
    nearest = did_you_mean(name, choices)
    if listed_by:
        valid = f" `{listed_by}` lists them all."
    elif nearest and len(choices) > _MOST_LISTED:
        valid = ""
    else:
        valid = f" Choose from: {', '.join(choices)}." if choices else " There are none to set."
    return InputError(f"Unknown {kind} {name!r}.{nearest}{valid}", key=(name,), value=value)


def did_you_mean(name: object, choices: Iterable[str]) -> str:
    """A sentence to append that offers the nearest choice, if one is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name)[:_LONGEST_NAME].lower(), list(by_lower_case), n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def as_request_error(error: Exception) -> OutriderError:
    """What the caller of a request is told when this ends it. They get no traceback, so it has a plug-in's line."""
    if isinstance(error, OutriderError):
        return error
    places = [
        f" in {PurePath(frame.f_code.co_filename).name}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(PLUGIN_MODULE)
    ]
    return OutriderError(f"Decoding failed{''.join(places[-1:])}: {error!r}")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
