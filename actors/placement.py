"""Where roles live: in this process, or each on a Ray actor."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

from outrider.actors.handle import Handle, LocalHandle
from outrider.platform.core.errors import InputError, unknown_name_error


@dataclass(frozen=True)
class DeviceSpec:
    """What a role asks for. `gpus` and `cpus` are reserved. Without `threads` it has as many as a plain process."""

    gpus: float = 0
    threads: int | None = None
    cpus: float = 0

    def __post_init__(self) -> None:
        if not (0 <= self.gpus <= 1 or (self.gpus > 1 and self.gpus % 1 == 0)):
            raise InputError(f"A role takes a share of one GPU or a whole number of them, not {self.gpus}.")
        if self.threads is not None and self.threads < 1:
            raise InputError(f"A role needs at least one thread, not {self.threads}.")
        if not 0 <= self.cpus < math.inf:
            raise InputError(f"A role takes zero or more CPUs, not {self.cpus}.")


ANY_DEVICE = DeviceSpec()


@dataclass(frozen=True)
class Timeouts:
    """How long to wait before giving up."""

    heartbeat_s: float = 15  # for any sign of life from an actor
    autoscale_s: float = 300  # for an autoscaler to add nodes

    def __post_init__(self) -> None:
        if not (0 < self.heartbeat_s < math.inf and self.autoscale_s >= 0):
            raise InputError(
                f"Time limits must be positive numbers of seconds, not {self.heartbeat_s} and {self.autoscale_s}."
            )


DEFAULT_TIMEOUTS = Timeouts()


class Placement(Protocol):
    def reserve(self, devices: Mapping[str, DeviceSpec]) -> None:
        """Hold all of `devices`, or none, until `close`. `host` then knows them by name."""

    def start_worker(
        self, name: str, factory: Callable[..., object], *args: Any, device: DeviceSpec | str = ANY_DEVICE
    ) -> Handle:
        """Build `factory(*args)` and return a handle to it. `name` is what errors call the role."""

    def stop_worker(self, handle: Handle) -> None:
        """End one role, whatever state it is in. A device from `reserve` stays reserved."""

    def free_cpus(self) -> list[float]:
        """The CPUs that nobody has reserved, on each live node."""

    def free_gpus(self) -> list[float]:
        """And the GPUs."""

    def close(self) -> None:
        """Release every role and device. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class LocalPlacement(Placement):
    """Roles share this process, and so its threads and devices."""

    def reserve(self, devices: Mapping[str, DeviceSpec]) -> None:
        """There is nobody to hold them against."""

    def start_worker(
        self, name: str, factory: Callable[..., object], *args: Any, device: DeviceSpec | str = ANY_DEVICE
    ) -> Handle:
        return LocalHandle(factory(*args))

    def stop_worker(self, handle: Handle) -> None:
        """A local role lives as long as its handle."""

    def free_cpus(self) -> list[float]:
        return [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]

    def free_gpus(self) -> list[float]:
        """It keeps no count of them."""
        return [0]

    def close(self) -> None:
        """A local role lives as long as its handle."""


def open_placement(kind: Literal["local", "ray"], patience: Timeouts = DEFAULT_TIMEOUTS) -> Placement:
    if kind == "local":
        return LocalPlacement()
    if kind == "ray":
        try:
            from outrider.actors.ray.placement import RayPlacement
        except ModuleNotFoundError as error:
            if error.name != "ray":
                raise
            raise InputError("Placement 'ray' needs Ray: pip install 'ray[default]', or use 'local'.") from None
        return RayPlacement(patience)
    raise unknown_name_error("placement", kind, ["local", "ray"])
