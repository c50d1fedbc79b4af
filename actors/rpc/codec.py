"""Serialises the calls, results and exceptions that cross an RPC connection."""

import pickle
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from outrider.actors.rpc import framing
from outrider.platform.core.errors import OutriderError, first_line


def encode(value: object) -> bytes:
    message = _pickled(value)
    if len(message) > framing.MAX_MESSAGE_BYTES:
        raise OutriderError(
            f"An RPC message may have {framing.MAX_MESSAGE_BYTES:,} bytes, and this one has {len(message):,}."
        )
    return message


def _pickled(value: object) -> bytes:
    """Plain pickle is faster than cloudpickle, but cannot carry a closure or a class defined in `__main__`."""
    try:
        if b"__main__" not in (message := pickle.dumps(value, pickle.HIGHEST_PROTOCOL)):
            return message
    except (pickle.PicklingError, AttributeError, TypeError):
        pass
    from ray import cloudpickle

    return cloudpickle.dumps(value)


class RemoteTraceback(Exception):
    """The traceback of an exception in the worker's process, which the caller sees as the exception's cause."""


@dataclass(frozen=True)
class RemoteFailure:
    """The reply to a call that raised. The exception is pickled separately, since it may fail to unpickle."""

    error: bytes
    summary: str
    trace: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        pickled = b""
        with suppress(Exception):
            pickled = encode(error)
        return cls(pickled, f"{type(error).__name__}: {first_line(error)}", "".join(traceback.format_exception(error)))

    def reraise(self) -> NoReturn:
        error: Any = RuntimeError(self.summary)
        with suppress(Exception):
            error = pickle.loads(self.error)
        # An OutriderError's message is complete. Any other exception is a bug, and keeps the worker's traceback.
        raise error from (None if isinstance(error, OutriderError) else RemoteTraceback(f"\n{self.trace}"))
