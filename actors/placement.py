"""Where workers run: in this process, or each on a Ray actor."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

from outrider.actors.handle import Handle, LocalHandle
from outrider.platform.core.errors import InputError

Factory = Callable[..., object]  # builds a worker, in the worker's own process


@dataclass(frozen=True)
class DeviceSpec:
    """The resources of one device. `gpus` and `cpus` are reserved; `threads` limits each worker's compute threads."""

    gpus: float = 0
    threads: int | None = None
    cpus: float = 0

    def __post_init__(self) -> None:
        if not (0 <= self.gpus <= 1 or (self.gpus > 1 and self.gpus % 1 == 0)):
            raise InputError(f"A worker takes a share of one GPU or a whole number of them, not {self.gpus}.")
        if self.threads is not None and self.threads < 1:
            raise InputError(f"A worker needs at least one thread, not {self.threads}.")
        if not 0 <= self.cpus < math.inf:
            raise InputError(f"A worker takes zero or more CPUs, not {self.cpus}.")


ANY_DEVICE = DeviceSpec()


@dataclass(frozen=True)
class Timeouts:
    """How long a placement waits for an actor, and for a cluster to grow."""

    heartbeat_s: float = 15  # for any sign of life from an actor
    autoscale_s: float = 300  # for an autoscaler to add nodes

    def __post_init__(self) -> None:
        if not (0 < self.heartbeat_s < math.inf and self.autoscale_s >= 0):
            given = f"{self.heartbeat_s} and {self.autoscale_s}"
            raise InputError(f"Time limits must be positive numbers of seconds, not {given}.")


DEFAULT_TIMEOUTS = Timeouts()


class Placement(Protocol):
    """Reserves devices, and starts and stops workers on them."""

    def reserve(self, devices: Mapping[str, DeviceSpec]) -> None:
        """Reserves all of `devices`, or none, until `close`. `start_worker` then accepts their names."""

    def start_worker(self, name: str, factory: Factory, *args: Any, device: DeviceSpec | str = ANY_DEVICE) -> Handle:
        """Starts the worker `factory(*args)` and returns its handle. Error messages call the worker `name`."""

    def stop_worker(self, handle: Handle) -> None:
        """Ends one worker, in whatever state. A device from `reserve` stays reserved."""

    def free_cpus(self) -> list[float]:
        """The CPUs that nobody has reserved, on each live node."""

    def free_gpus(self) -> list[float]:
        """The GPUs that nobody has reserved, on each live node."""

    def close(self) -> None:
        """Releases every worker and device. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class LocalPlacement(Placement):
    """Runs every worker in this process, where all share the same threads and devices."""

    def reserve(self, devices: Mapping[str, DeviceSpec]) -> None:
        """A single process has nothing to reserve."""

    def start_worker(self, name: str, factory: Factory, *args: Any, device: DeviceSpec | str = ANY_DEVICE) -> Handle:
        return LocalHandle(factory(*args))

    def stop_worker(self, handle: Handle) -> None:
        """A local worker lives as long as its handle."""

    def free_cpus(self) -> list[float]:
        return [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]

    def free_gpus(self) -> list[float]:
        """GPUs are not counted without Ray."""
        return [0]

    def close(self) -> None:
        """A local worker lives as long as its handle."""
