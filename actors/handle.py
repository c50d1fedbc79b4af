"""How a role is called, wherever it lives."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from outrider.platform.core.errors import OutriderError

T_co = TypeVar("T_co", covariant=True)


class WorkerDiedError(OutriderError):
    """A role's process died, froze, never started or was closed. `role` is the name it was hosted under."""

    def __init__(self, role: str, message: str) -> None:
        super().__init__(message)
        self.worker_name = role

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.worker_name, *self.args)


class Future(Protocol[T_co]):
    def result(self) -> T_co:
        """Wait for the call, then return its value or raise its exception."""


class Handle(Protocol):
    @property
    def traffic(self) -> int:
        """The bytes of calls and replies that this process has sent and received so far."""

    def call(self, method: str, *args: Any) -> Future[Any]:
        """Start `role.method(*args)`. One caller's calls run one at a time, first in, first out."""


class LocalHandle:
    """A role in this process. Calls run at once, but fail where a remote call would: in `result`."""

    traffic = 0

    def __init__(self, role: object) -> None:
        self.worker = role

    def call(self, method: str, *args: Any) -> Future[Any]:
        try:
            return _CompletedFuture(getattr(self.worker, method)(*args))
        except Exception as error:
            return FailedFuture(error)


@dataclass(slots=True)
class _CompletedFuture:
    value: Any

    def result(self) -> Any:
        return self.value


@dataclass(slots=True)
class FailedFuture:
    error: Exception

    def result(self) -> Any:
        raise self.error
