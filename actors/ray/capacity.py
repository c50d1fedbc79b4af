"""What a Ray cluster has, and whether it can get more."""

import json
from collections.abc import Mapping
from typing import Any

import ray
from ray._private import ray_constants, state
from ray.autoscaler._private.util import format_readonly_node_type
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

from outrider.platform.core.errors import InputError

Bundle = dict[str, float]  # amounts of "CPU" and "GPU", all on one node

_ROUNDING = 1e-4  # Ray's unit
_ASK_S = 5
_MOST_NAMED = 4  # devices in a message


def free(resource: str) -> list[float]:
    """The unreserved amount on each live node."""
    available = state.available_resources_per_node()
    return [available.get(node["NodeID"], {}).get(resource, 0.0) for node in ray.nodes() if node["Alive"]]


def could_hold(bundles: Mapping[str, Bundle]) -> bool:
    """False if the present nodes would be too few or too small even when idle."""
    nodes = _nodes()
    return all(any(_fits(bundle, node) for node in nodes) for bundle in bundles.values()) and _fits(
        _total(list(bundles.values())), _total(nodes)
    )


def can_autoscale() -> bool:
    """Every head runs an autoscaler, but most only report. One that launches nodes gives their types names."""
    gcs = _gcs()
    if any(node.ray_node_type_name for node in get_cluster_resource_state(gcs).node_states):
        return True
    # The first version keeps the names in its status, and makes some up when it only reports.
    status = json.loads(gcs.internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), None) or "{}")
    types = status.get("autoscaler_report", {}).get("node_type_mapping") or {}
    return any(not name.startswith(format_readonly_node_type("")) for name in types.values())


def is_infeasible(group: Any) -> bool:
    """Whether the autoscaler has found that no node it may launch would help. Only its second version says."""
    status = GetClusterStatusReply.FromString(_gcs().get_cluster_status(_ASK_S))
    return any(
        group.id.hex() in request.details for request in status.autoscaling_state.infeasible_gang_resource_requests
    )


def describe_bundles(bundles: Mapping[str, Bundle]) -> str:
    if len(bundles) > _MOST_NAMED:
        return f"{_amounts(_total(list(bundles.values())))} for {len(bundles)} devices"
    return ", ".join(f"{_amounts(bundle)} for the {name}" for name, bundle in bundles.items())


def insufficient_resources_error(bundles: Mapping[str, Bundle], autoscaler: str = "") -> InputError:
    """`autoscaler` is a sentence on why it did not help, if there is one."""
    nodes = _nodes()
    has = ", and ".join(
        f"{_total(nodes).get(resource, 0):g} {resource}(s) in all, with {sum(free(resource)):g} free and at most "
        f"{max(node.get(resource, 0) for node in nodes):g} on a node"
        for resource in _total(list(bundles.values()))
    )
    facts = f"Cannot reserve {describe_bundles(bundles)}: the Ray cluster has {has}. {autoscaler}"
    return InputError(f"{facts.rstrip()} Ask for fewer devices, or add some to the cluster.")


def _gcs() -> Any:
    return ray._private.worker.global_worker.gcs_client


def _nodes() -> list[Bundle]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _total(bundles: list[Bundle]) -> Bundle:
    resources = sorted({resource for bundle in bundles for resource in bundle})
    return {resource: sum(bundle.get(resource, 0) for bundle in bundles) for resource in resources}


def _fits(bundle: Bundle, room: Bundle) -> bool:
    return all(amount <= room.get(resource, 0) + _ROUNDING for resource, amount in bundle.items())


def _amounts(bundle: Bundle) -> str:
    return " and ".join(f"{amount:g} {resource}(s)" for resource, amount in bundle.items())
