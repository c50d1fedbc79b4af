"""Where roles live: in this process, or each on a Ray actor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

from outrider.actors.handle import Handle, LocalHandle
from outrider.platform.errors import InputError, unknown


@dataclass(frozen=True)
class Device:
    """What a role asks for. Without `threads` it gets as many as a plain process would."""

    gpus: float = 0
    threads: int | None = None

    def __post_init__(self) -> None:
        if not (0 <= self.gpus <= 1 or (self.gpus > 1 and self.gpus % 1 == 0)):
            raise InputError(f"A role takes a share of one GPU or a whole number of them, not {self.gpus}.")
        if self.threads is not None and self.threads < 1:
            raise InputError(f"A role needs at least one thread, not {self.threads}.")


ANY_DEVICE = Device()


class Placement(Protocol):
    def host(self, name: str, factory: Callable[..., object], *args: Any, device: Device = ANY_DEVICE) -> Handle:
        """Build `factory(*args)` and return a handle to it. `name` is what errors call the role."""

    def close(self) -> None:
        """Release every role. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class LocalPlacement(Placement):
    """Roles share this process, and so its threads and devices."""

    def host(self, name: str, factory: Callable[..., object], *args: Any, device: Device = ANY_DEVICE) -> Handle:
        return LocalHandle(factory(*args))

    def close(self) -> None:
        """A local role lives as long as its handle."""


def open_placement(kind: Literal["local", "ray"]) -> Placement:
    if kind == "local":
        return LocalPlacement()
    if kind == "ray":
        try:
            from outrider.actors.ray_placement import RayPlacement
        except ModuleNotFoundError as error:
            if error.name != "ray":
                raise
            raise InputError("Placement 'ray' needs Ray: pip install 'ray[default]', or use 'local'.") from None
        return RayPlacement()
    raise unknown("placement", kind, ["local", "ray"])
