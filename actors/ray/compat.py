"""Starting a Ray node with only the processes that outrider uses: the GCS, the raylet and the runtime env agent.

Each of Ray's other processes takes a second or more of a core to start, and then polls. The raylet also gives its
agents only 15 s to report their ports, which a busy machine exceeds. Here the start waits for no Python process.
"""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ray._private import services, utils
from ray._private.node import Node

from outrider.actors import overrides
from outrider.actors.ray.priority import INHERITED_PRIORITY

_START_TIMEOUT_S = 600
_DEFAULTS = {
    "RAY_gcs_server_port_wait_time_s": str(_START_TIMEOUT_S),
    "RAY_agent_register_timeout_ms": str(1000 * _START_TIMEOUT_S),
    "RAY_worker_register_timeout_seconds": str(_START_TIMEOUT_S),
    "RAY_agent_manager_retry_interval_ms": "100",  # between the raylet's calls to an agent that is still starting
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",  # every role needs a worker with an environment of its own
    **INHERITED_PRIORITY,
}
_UNUSED_PROCESSES = ("start_monitor", "start_api_server", "start_log_monitor")

# The raylet insists on a dashboard agent. `cat` stands in, and ends with the raylet, which holds its input open.
_NO_DASHBOARD_AGENT_FLAGS = [
    # The shell takes the flags that the raylet adds. A program may catch Ctrl-C and go on, so Ray must outlive it.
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


@contextmanager
def minimal_node() -> Iterator[None]:
    """Applies to a node that starts within the block. The user's own time limits and priority are kept."""
    ray_start_raylet, ray_start_process = services.start_raylet, services.start_ray_process

    def start_raylet(*args: Any, **settings: Any) -> Any:
        """A raylet that is told the runtime env agent's port waits for that agent only when an actor needs it."""
        return ray_start_raylet(*args, **settings | {"runtime_env_agent_port": _free_port()})

    def start_process(command: list[str], *args: Any, **settings: Any) -> Any:
        """The last value of a repeated flag counts."""
        flags = _NO_DASHBOARD_AGENT_FLAGS if command[0] == services.RAYLET_EXECUTABLE else []
        return ray_start_process([*command, *flags], *args, **settings)

    with ExitStack() as stack:
        stack.enter_context(overrides.environment(**overrides.unset_among(_DEFAULTS), **_NO_DASHBOARD_AGENT_VARIABLES))
        for name in _UNUSED_PROCESSES:
            stack.enter_context(overrides.attribute(Node, name, _do_nothing))
        stack.enter_context(overrides.attribute(utils, "get_dashboard_dependency_error", _do_nothing))  # slow imports
        stack.enter_context(overrides.attribute(services, "start_raylet", start_raylet))
        stack.enter_context(overrides.attribute(services, "start_ray_process", start_process))
        yield


def _do_nothing(*args: object, **settings: object) -> None:
    pass


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
