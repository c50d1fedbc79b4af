"""One Ray actor for each role."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outrider.actors.handle import Handle
from outrider.actors.placement import ANY_DEVICE, DeviceSpec, Placement, Timeouts
from outrider.actors.ray import actor as host
from outrider.actors.ray import capacity, orphans, priority
from outrider.actors.ray.handle import RayHandle
from outrider.actors.ray.lease import RaySession, SessionClosedError
from outrider.actors.ray.placement_groups import PlacementGroups, ReservedDevice
from outrider.actors.rpc import handshake
from outrider.actors.rpc.client import RpcClient
from outrider.platform.core.errors import InputError, unknown_name_error

_STRANDED_S = 5  # for Ray to move a device whose node has gone
_GPU_SLIVER = 0.0001  # the least that Ray grants

cloudpickle.register_pickle_by_value(host)
_HostActor = ray.remote(host.WorkerActor)
_visible_gpus = ray.remote(host.visible_gpus)


@dataclass(frozen=True)
class _RunningWorker:
    actor: Any
    group: Any  # if it was reserved for this role alone


class RayPlacement(Placement):
    def __init__(self, patience: Timeouts) -> None:
        self._frozen_s = patience.heartbeat_s
        self._seats: dict[str, ReservedDevice] = {}
        self._hosted: dict[RpcClient, _RunningWorker] = {}
        self._pid = os.getpid()
        self._lease = RaySession()
        self._reservations = PlacementGroups(self._lease, patience.autoscale_s)
        atexit.register(self.close)

    def reserve(self, devices: Mapping[str, DeviceSpec]) -> None:
        if taken := sorted(devices.keys() & self._seats.keys()):
            raise InputError(f"A device named {taken[0]!r} is already reserved.")
        self._seats |= self._reservations.reserve(devices)

    def start_worker(
        self, name: str, factory: Callable[..., object], *args: Any, device: DeviceSpec | str = ANY_DEVICE
    ) -> Handle:
        """Return without waiting for the factory. If it raises, so does the result of every call."""
        if isinstance(device, str) and device not in self._seats:
            raise unknown_name_error("device", device, self._seats)
        key, recipe = handshake.new_key(), cloudpickle.dumps((factory, args))
        seat = self._seats[device] if isinstance(device, str) else self._reservations.reserve({name: device})[name]
        with self._lease.in_use():
            actor = _launch(seat, key, self._frozen_s, recipe)
            handle = RayHandle(name, key, self._frozen_s, actor)
            priority.warn_if_lower(actor)
            self._hosted[handle.client] = _RunningWorker(actor, None if isinstance(device, str) else seat.group)
        if seat.group is not None:
            threading.Thread(target=self._watch, args=(handle.client, seat), name="outrider-start", daemon=True).start()
        return handle

    def stop_worker(self, handle: Handle) -> None:
        if isinstance(handle, RayHandle):
            with suppress(SessionClosedError), self._lease.in_use():
                self._end(handle.client)

    def free_cpus(self) -> list[float]:
        with self._lease.in_use():
            return capacity.free("CPU")

    def free_gpus(self) -> list[float]:
        with self._lease.in_use():
            return capacity.free("GPU")

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child inherits the exit hook, but owns nothing
            return
        with self._lease.closing():
            atexit.unregister(self.close)
            for link in list(self._hosted):
                self._end(link)
            self._reservations.release_all()

    def _end(self, link: RpcClient, how: str = " has been closed.") -> None:
        if hosted := self._hosted.pop(link, None):
            link.fail(how)
            if ray.is_initialized():
                ray.kill(hosted.actor)
                orphans.release(dying=hosted.actor)
            self._reservations.release(hosted.group)

    def _watch(self, link: RpcClient, seat: ReservedDevice) -> None:
        """Until the actor has started. Ray would let it wait for ever for a node that has gone."""
        reached = time.monotonic()
        with suppress(SessionClosedError):
            while not futures.wait([link.address], 0.5).done and link.failure is None:
                if self._reservations.is_reachable(seat):
                    reached = time.monotonic()
                elif time.monotonic() - reached > _STRANDED_S:
                    with self._lease.in_use():
                        self._end(link, " cannot start: the node that held its device has gone.")


def _launch(seat: ReservedDevice, key: bytes, frozen_s: float, recipe: bytes) -> Any:
    """The group holds the device, and the actor next to none of it. So roles share one, and a replacement fits."""
    gpus = seat.device.gpus
    where = {
        "num_cpus": 0,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(seat.group, seat.index) if seat.group else "DEFAULT",
        "enable_task_events": False,
    }
    # A sliver of a GPU makes Ray show it to the actor. Several cannot be shared so: a brief task takes and names them.
    visible = _visible_gpus.options(num_gpus=gpus, **where).remote() if gpus > 1 else None
    return _HostActor.options(
        num_gpus=_GPU_SLIVER if 0 < gpus <= 1 else 0,
        runtime_env={"env_vars": thread_variables(seat.device.threads)},
        **where,
    ).remote(host.WorkerEnv.capture(), visible, key, frozen_s, recipe)


def thread_variables(threads: int | None) -> dict[str, str]:
    """The environment variables that set the number and the priority of an actor's threads."""
    variables = priority.INHERITED_PRIORITY | {"RAY_NUM_THREADS_ENV_VARS": ""}  # or Ray defaults OMP_NUM_THREADS to 1
    if threads is not None:
        variables["OMP_NUM_THREADS"] = str(threads)
    elif "OMP_NUM_THREADS" in os.environ and not _started_by_ray():
        # In a worker or a job the value may be Ray's default. A user's own reaches the actor by inheritance.
        variables["OMP_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"]
    return variables


def _started_by_ray() -> bool:
    return ray._private.worker.global_worker.mode == ray.WORKER_MODE or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
