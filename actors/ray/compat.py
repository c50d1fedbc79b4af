"""Every use of a name that Ray does not promise to keep. This module is why Ray is pinned to one minor version.

tests/actors/test_ray_compat.py fails if Ray changes one of these names, or if another module uses such a name.
Serve and Train are slow to import, so the functions that need them import them.
"""

import asyncio
import json
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants, services, state, utils, worker
from ray._private.node import Node
from ray.autoscaler._private.util import format_readonly_node_type
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

from outrider.actors import overrides
from outrider.actors.ray.priority import INHERITED_PRIORITY

_GCS_TIMEOUT_S = 5
_START_TIMEOUT_S = 600
_NODE_DEFAULTS = {
    "RAY_gcs_server_port_wait_time_s": str(_START_TIMEOUT_S),
    "RAY_agent_register_timeout_ms": str(1000 * _START_TIMEOUT_S),
    "RAY_worker_register_timeout_seconds": str(_START_TIMEOUT_S),
    "RAY_agent_manager_retry_interval_ms": "100",  # between the raylet's calls to an agent that is still starting
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",  # every actor needs a process with an environment of its own
    **INHERITED_PRIORITY,
}
# The raylet insists on a dashboard agent. `cat` replaces the agent, and ends when the raylet closes its input.
_NO_DASHBOARD_AGENT_FLAGS = [
    # The shell absorbs the flags that the raylet adds. It ignores Ctrl-C, which the user's program may catch.
    "--dashboard_agent_command=sh -c \"trap '' INT; exec cat\"",
    *(f"--{name}=-1" for name in ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")),
]
_NO_DASHBOARD_AGENT_VARIABLES = {
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_ray_event": "0",
    "RAY_enable_core_worker_ray_event_to_aggregator": "0",
    "RAY_task_events_report_interval_ms": "0",
}

# Starting and joining Ray


@contextmanager
def minimal_node() -> Iterator[None]:
    """A node that starts within the block runs only the GCS, the raylet, its runtime env agent and the log monitor.

    Each of Ray's other processes takes a second or more of a core to start. The raylet also gives its agents only 15 s
    to report their ports, which a busy machine exceeds, so this node's start waits for no Python process. The user's
    own time limits and priority are kept.
    """
    ray_start_raylet, ray_start_process = services.start_raylet, services.start_ray_process

    def start_raylet(*args: Any, **settings: Any) -> Any:
        """A raylet that is told the runtime env agent's port waits for that agent only when an actor needs it."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            settings["runtime_env_agent_port"] = probe.getsockname()[1]
        return ray_start_raylet(*args, **settings)

    def start_process(command: list[str], *args: Any, **settings: Any) -> Any:
        """The raylet takes the last value of a repeated flag."""
        flags = _NO_DASHBOARD_AGENT_FLAGS if command[0] == services.RAYLET_EXECUTABLE else []
        return ray_start_process([*command, *flags], *args, **settings)

    with (
        overrides.environment(**overrides.unset_among(_NODE_DEFAULTS), **_NO_DASHBOARD_AGENT_VARIABLES),
        overrides.attribute(Node, "start_monitor", _do_nothing),
        overrides.attribute(Node, "start_api_server", _do_nothing),
        overrides.attribute(utils, "get_dashboard_dependency_error", _do_nothing),  # it makes slow imports
        overrides.attribute(services, "start_raylet", start_raylet),
        overrides.attribute(services, "start_ray_process", start_process),
    ):
        yield


def _do_nothing(*args: object, **settings: object) -> None:
    pass


def start_loopback_node(folder: Path, **settings: Any) -> int:
    """Calls `ray.init` for a minimal node with its files in `folder`. Returns the raylet's pid."""
    with (
        minimal_node(),
        # Ray read these two from the environment when it was imported, perhaps by the user's program.
        overrides.attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
        overrides.attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),  # it would install packages
    ):
        ray.init(address="local", _temp_dir=str(folder), **settings)
    [raylet] = worker.global_worker.node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
    return raylet.process.pid


def own_process_groups() -> AbstractContextManager[None]:
    """Keeps the processes that Ray starts within the block out of reach of signals to this process's group.

    This applies only on Linux, where Ray's processes still die with this one.
    """
    detached = partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
    return overrides.attribute(services, "ConsolePopen", detached)


def forget_auth_token() -> None:
    """Makes Ray read its token again. Ray otherwise keeps the first token that it has seen in this process."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def set_job_name(name: str) -> None:
    """Sets the entrypoint that Ray shows to the whole cluster for this driver, in place of its command line."""
    utils.get_entrypoint_name = lambda: name


@contextmanager
def quiet_driver() -> Iterator[None]:
    """Keeps Ray off standard output, which carries results, and away from this process's signal handlers."""

    def print_logs(batch: dict[str, Any], ignore_prefix: bool) -> None:
        # What workers print is passed on. Ray's own notices repeat what a failed call already raises.
        if batch.get("pid") not in ("raylet", "autoscaler"):
            worker.print_worker_logs(batch, sys.stderr, ignore_prefix)

    with (
        overrides.attribute(worker, "print_to_stdstream", print_logs),  # no option of `ray.init` silences all of it
        overrides.attribute(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


# The state of the cluster


def is_worker_process() -> bool:
    """Whether this process is a Ray actor or task, and not a driver."""
    return worker.global_worker.mode == ray.WORKER_MODE


def actor_id(actor: Any) -> str:
    return actor._actor_id.hex()


def is_actor_dead(id: str) -> bool:
    return state.actors(id).get("State") == "DEAD"


def available_resources_by_node() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


def can_autoscale() -> bool:
    """Whether the cluster's autoscaler launches nodes. Every head runs an autoscaler, but most of them only report."""
    gcs = worker.global_worker.gcs_client
    if any(node.ray_node_type_name for node in get_cluster_resource_state(gcs).node_states):
        return True
    # Autoscaler v1 keeps the names of the node types in its status, and makes some up when it only reports.
    status = json.loads(gcs.internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), None) or "{}")
    types = status.get("autoscaler_report", {}).get("node_type_mapping") or {}
    return any(not name.startswith(format_readonly_node_type("")) for name in types.values())


def is_infeasible(group: Any) -> bool:
    """Whether the autoscaler has found that no node it may launch fits a placement group. Only v2 reports this."""
    status = GetClusterStatusReply.FromString(worker.global_worker.gcs_client.get_cluster_status(_GCS_TIMEOUT_S))
    requests = status.autoscaling_state.infeasible_gang_resource_requests
    return any(group.id.hex() in request.details for request in requests)


# Ray Serve


def is_serve_running() -> bool:
    from ray.serve.context import _get_global_client

    return bool(_get_global_client(raise_if_no_controller_running=False))


def show_only_this_jobs_logs() -> None:
    """Undoes Serve's request for the output of every job on the cluster."""
    worker.global_worker._filter_logs_by_job = True


def bind_replica_grpc_to_node() -> None:
    """Keeps a Serve replica's gRPC port on the node's address, and off other interfaces. Call it in the constructor."""
    from ray.serve._private import replica

    bind, host = replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    replica.add_port_to_grpc_server = lambda server, _: bind(server, address)


def subscribe_to_replicas(handle: Any, on_change: Callable[[dict[str, Any]], None]) -> Callable[[], None]:
    """Reports a deployment's running replicas, now and at each change. Returns the function that unsubscribes.

    `on_change` runs on this event loop, and gets the result of each replica's `record_replica_metadata` by its name.
    """
    from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
    from ray.serve.context import _get_global_client

    def report(targets: Any) -> None:
        on_change({each.replica_id.unique_id: each.replica_metadata for each in targets.running_replicas})

    listeners = {(LongPollNamespace.DEPLOYMENT_TARGETS, handle.deployment_id): report}
    client_id = f"outrider-gateway-{handle.deployment_name}"
    return LongPollClient(_get_global_client()._controller, listeners, asyncio.get_running_loop(), client_id).stop


# Ray Train


def data_parallel_trainer(*args: Any, **settings: Any) -> Any:
    """Ray Train's `DataParallelTrainer`, for a Ray that may have no dashboard.

    `TorchTrainer` is not used, because its rendezvous listens on every interface and asks for no token.
    """
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[object]:
            # The cleaner polls the dashboard. The placement group that it guards ends with the job anyway.
            callbacks = super()._create_default_callbacks()
            return [callback for callback in callbacks if not isinstance(callback, PlacementGroupCleanerCallback)]

    return Trainer(*args, **settings)
