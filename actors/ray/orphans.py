"""The placement groups of roles that opened a placement and then died. Ray would keep them until the job ends."""

import secrets
from typing import Any

import ray
from ray._private import state
from ray.util.placement_group import PlacementGroup

_PREFIX = "outrider:"


def group_name() -> str:
    """The name for a new group, which records the actor that makes it."""
    maker = ray.get_runtime_context().get_actor_id() if _in_worker() else None
    return f"{_PREFIX}{maker}:{secrets.token_hex(8)}" if maker else ""


def release(dying: Any = None) -> None:
    """Remove the groups of actors that are dead, and of one that is `dying`, which Ray may not have recorded yet."""
    for id, group in ray.util.placement_group_table().items():
        if group["name"].startswith(_PREFIX) and group["state"] != "REMOVED":
            maker = group["name"].split(":")[1]
            if (dying is not None and maker == dying._actor_id.hex()) or state.actors(maker).get("State") == "DEAD":
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(id)))


def _in_worker() -> bool:
    return ray._private.worker.global_worker.mode == ray.WORKER_MODE
