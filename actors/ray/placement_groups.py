"""Devices, held as the bundles of placement groups."""

import logging
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray

from outrider.actors.placement import DeviceSpec
from outrider.actors.ray import capacity, orphans
from outrider.actors.ray.lease import RaySession, SessionClosedError

log = logging.getLogger(__name__)

_RETURN_S = 5  # enough for the devices of a role that has just closed to come back
_PROMPT_S = 1  # a group that takes longer is waiting for something
_PROBE_S = 1  # for a node to accept a connection


@dataclass(frozen=True)
class ReservedDevice:
    """A device that is held. One that reserves nothing has no group."""

    device: DeviceSpec
    group: Any = None
    index: int = -1


class PlacementGroups:
    def __init__(self, lease: RaySession, growth_s: float) -> None:
        self._lease, self._growth_s = lease, growth_s
        self._groups: set[Any] = set()

    def reserve(self, devices: Mapping[str, DeviceSpec]) -> dict[str, ReservedDevice]:
        """All or nothing. It is done ahead of the actors, which would otherwise wait for their devices for ever."""
        seats = {name: ReservedDevice(device) for name, device in devices.items()}
        if bundles := {name: bundle for name, device in devices.items() if (bundle := bundle_of(device))}:
            group = self._gather(bundles)
            seats |= {name: ReservedDevice(devices[name], group, index) for index, name in enumerate(bundles)}
        return seats

    def is_reachable(self, seat: ReservedDevice) -> bool:
        """Whether the seat is on a node that answers. Ray itself takes much longer to miss one."""
        with self._lease.in_use():
            home = ray.util.placement_group_table(seat.group)["bundles_to_node_id"].get(seat.index)
            nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] == home]
        for node in nodes:
            with suppress(OSError), socket.create_connection(_raylet_address(node), _PROBE_S):
                return True
        return False

    def release(self, group: Any) -> None:
        if group in self._groups and ray.is_initialized():
            ray.util.remove_placement_group(group)
        self._groups.discard(group)

    def release_all(self) -> None:
        for group in self._groups.copy():
            self.release(group)

    def _gather(self, bundles: dict[str, capacity.Bundle]) -> Any:
        with self._lease.in_use():
            grows = capacity.can_autoscale()
            if not grows and not capacity.could_hold(bundles):
                raise capacity.insufficient_resources_error(bundles)
            self._groups.add(group := ray.util.placement_group(list(bundles.values()), "PACK", orphans.group_name()))
        try:
            self._await(group, bundles, grows)
        except BaseException:
            with suppress(SessionClosedError), self._lease.in_use():
                self.release(group)
            raise
        return group

    def _await(self, group: Any, bundles: dict[str, capacity.Bundle], grows: bool) -> None:
        start, unannounced = time.monotonic(), grows
        while True:
            waited = time.monotonic() - start
            with self._lease.in_use():
                if ray.util.placement_group_table(group)["state"] == "CREATED":
                    return
                orphans.release()
                if waited > _RETURN_S and not grows:
                    raise capacity.insufficient_resources_error(bundles)
                if waited > _RETURN_S and capacity.is_infeasible(group):
                    raise capacity.insufficient_resources_error(bundles, "Its autoscaler cannot add enough.")
                if waited > max(self._growth_s, _PROMPT_S) and grows:
                    raise capacity.insufficient_resources_error(
                        bundles, f"Its autoscaler did not add enough within {self._growth_s:g} s."
                    )
            if waited > _PROMPT_S and unannounced:
                log.warning(
                    "Waiting up to %g s for the autoscaler to add %s.",
                    self._growth_s,
                    capacity.describe_bundles(bundles),
                )
                unannounced = False
            self._lease.sleep(0.01 if waited < _PROMPT_S else 0.25)


def bundle_of(device: DeviceSpec) -> capacity.Bundle:
    return {resource: amount for resource, amount in (("CPU", device.cpus), ("GPU", device.gpus)) if amount}


def _raylet_address(node: dict[str, Any]) -> tuple[str, int]:
    return node["NodeManagerAddress"], node["NodeManagerPort"]
