"""The resources of a Ray cluster, and the error for a request that exceeds them."""

from collections.abc import Mapping

import ray

from outrider.actors.ray import compat
from outrider.platform.core.errors import InputError

Bundle = dict[str, float]  # amounts of "CPU" and "GPU", all on one node

_ROUNDING = 1e-4  # the smallest amount that Ray counts
_MAX_NAMED_DEVICES = 4  # a message names at most this many devices


def free(resource: str) -> list[float]:
    """The unreserved amount on each live node."""
    available = compat.available_resources_by_node()
    return [available.get(node["NodeID"], {}).get(resource, 0.0) for node in ray.nodes() if node["Alive"]]


def could_hold(bundles: Mapping[str, Bundle]) -> bool:
    """False if the present nodes would be too few or too small even when idle."""
    nodes = _nodes()
    each_fits = all(any(_fits(bundle, node) for node in nodes) for bundle in bundles.values())
    return each_fits and _fits(_total(list(bundles.values())), _total(nodes))


def describe_bundles(bundles: Mapping[str, Bundle]) -> str:
    if len(bundles) > _MAX_NAMED_DEVICES:
        return f"{_amounts(_total(list(bundles.values())))} for {len(bundles)} devices"
    return ", ".join(f"{_amounts(bundle)} for the {name}" for name, bundle in bundles.items())


def insufficient_resources_error(bundles: Mapping[str, Bundle], autoscaler: str = "") -> InputError:
    """`autoscaler` is a sentence that says why the cluster's autoscaler did not help, if the cluster has one."""
    nodes = _nodes()
    has = ", and ".join(
        f"{_total(nodes).get(resource, 0):g} {resource}(s) in all, with {sum(free(resource)):g} free and at most "
        f"{max(node.get(resource, 0) for node in nodes):g} on a node"
        for resource in _total(list(bundles.values()))
    )
    facts = f"Cannot reserve {describe_bundles(bundles)}: the Ray cluster has {has}. {autoscaler}"
    return InputError(f"{facts.rstrip()} Ask for fewer devices, or add some to the cluster.")


def _nodes() -> list[Bundle]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _total(bundles: list[Bundle]) -> Bundle:
    resources = sorted({resource for bundle in bundles for resource in bundle})
    return {resource: sum(bundle.get(resource, 0) for bundle in bundles) for resource in resources}


def _fits(bundle: Bundle, resources: Bundle) -> bool:
    return all(amount <= resources.get(resource, 0) + _ROUNDING for resource, amount in bundle.items())


def _amounts(bundle: Bundle) -> str:
    return " and ".join(f"{amount:g} {resource}(s)" for resource, amount in bundle.items())
