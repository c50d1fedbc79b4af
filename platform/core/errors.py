"""The two errors that users see, `OutriderError` and `InputError`, and helpers for their messages."""

import difflib
import traceback
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath

PLUGIN_MODULE = "_outrider_plugin_"  # how the module name of a plug-in begins
_MAX_LISTED = 12
_MAX_NAME_LENGTH = 256  # only this much is compared with the choices, since a request may bring megabytes


class OutriderError(Exception):
    """The input was valid, but the work failed."""


class InputError(OutriderError, ValueError):
    """The user's input cannot be used. The message names the cause and the fix.

    An error about a setting carries the keys that lead to it, outermost first, and the value if that is known.
    From those, the reader of a YAML file finds the setting's line.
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
    """The error for a name that is not among `known`, with a suggestion. `value` is what the name was set to.

    The known names are left out if the command `listed_by` prints them, or if there are many and one of them is close.
    """
    choices = sorted(known)
    nearest = did_you_mean(name, choices)
    if listed_by:
        valid = f" `{listed_by}` lists them all."
    elif nearest and len(choices) > _MAX_LISTED:
        valid = ""
    else:
        valid = f" Choose from: {', '.join(choices)}." if choices else " There are none to set."
    return InputError(f"Unknown {kind} {name!r}.{nearest}{valid}", key=(name,), value=value)


def did_you_mean(name: object, choices: Iterable[str]) -> str:
    """A sentence to append that offers the nearest choice, if one is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name)[:_MAX_NAME_LENGTH].lower(), list(by_lower_case), n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def as_request_error(error: Exception) -> OutriderError:
    """The error that a failed request reports. It has no traceback, so it names the line of any plug-in at fault."""
    if isinstance(error, OutriderError):
        return error
    places = [
        f" in {PurePath(frame.f_code.co_filename).name}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(PLUGIN_MODULE)
    ]
    return OutriderError(f"Decoding failed{''.join(places[-1:])}: {error!r}")


def first_line(error: BaseException) -> str:
    """A library's error message, cut short enough to quote in another message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
