"""One Ray actor for each role."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from outrider.actors import connection, host
from outrider.actors.handle import Handle
from outrider.actors.placement import ANY_DEVICE, Device, Placement
from outrider.actors.ray_handle import RayHandle
from outrider.platform.errors import InputError, OutriderError

_GPU_WAIT_S = 5  # enough for the GPUs of a role that has just closed to come back

cloudpickle.register_pickle_by_value(host)
_HostActor = ray.remote(host.Host)


class RayPlacement(Placement):
    def __init__(self) -> None:
        self._closed = False
        self._lock = threading.RLock()
        self._held = ExitStack()
        connection.acquire()
        self._held.callback(connection.release)

    def host(self, name: str, factory: Callable[..., object], *args: Any, device: Device = ANY_DEVICE) -> Handle:
        """Return without waiting for the factory. If it raises, so does the result of every call."""
        with self._lock:
            if self._closed or not ray.is_initialized():
                raise OutriderError(f"Cannot host the {name}: the placement has been closed.")
            recipe = cloudpickle.dumps((factory, args))
            actor = _HostActor.options(
                num_cpus=0,  # roles wait on each other, so reserving cores would deadlock a small machine
                num_gpus=device.gpus,
                scheduling_strategy=self._reserve_gpus(name, device.gpus) if device.gpus else "DEFAULT",
                runtime_env={"env_vars": _thread_variables(device.threads)},
                enable_task_events=False,
            ).remote(host.Surroundings.here(), recipe)
            handle = RayHandle(name, actor)
            self._held.callback(handle.close)
            return handle

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._held.close()

    def _reserve_gpus(self, name: str, gpus: float) -> PlacementGroupSchedulingStrategy:
        """Reserve ahead of the actor, which would otherwise wait for its GPUs for ever."""
        per_node = [node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]]
        if gpus <= max(per_node):
            group = ray.util.placement_group([{"GPU": gpus}])
            self._held.callback(_release, group)
            if group.wait(_GPU_WAIT_S):
                return PlacementGroupSchedulingStrategy(group)
            _release(group)
        raise InputError(
            f"The {name} asks for {gpus:g} GPU(s) on one node, but the Ray cluster has {sum(per_node):g} in all, "
            f"with {ray.available_resources().get('GPU', 0):g} free and at most {max(per_node):g} on a node. "
            "Ask for fewer devices, or add GPUs to the cluster."
        )


def _release(group: Any) -> None:
    if ray.is_initialized():
        ray.util.remove_placement_group(group)


def _thread_variables(threads: int | None) -> dict[str, str]:
    variables = {"RAY_NUM_THREADS_ENV_VARS": ""}  # or Ray defaults OMP_NUM_THREADS to 1
    if threads is not None:
        variables["OMP_NUM_THREADS"] = str(threads)
    elif "OMP_NUM_THREADS" in os.environ and not _started_by_ray():
        # In a worker or a job the value may be Ray's default. A user's own reaches the actor by inheritance.
        variables["OMP_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"]
    return variables


def _started_by_ray() -> bool:
    return ray._private.worker.global_worker.mode == ray.WORKER_MODE or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
