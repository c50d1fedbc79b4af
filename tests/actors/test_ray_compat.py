"""Notices when a new release of Ray changes anything that outrider uses and that Ray does not promise to keep."""

import ast
import inspect
import pkgutil
import re
from functools import cache
from pathlib import Path

import pytest
import ray

from tests.support.paths import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # in Serve's own code

COMPAT = ROOT / "actors" / "ray" / "compat.py"
PRIVATE = re.compile(r"^ray\.(.*\.)?(_[a-z]|(autoscaler|core|v2|serve\.context)\b)")

# What compat.py relies on beyond the existence of a name: each function's source must still have these texts.
RELIED_ON = {
    "ray._private.node.Node.start_head_processes": ["self.start_monitor(", "self.start_api_server("],
    "ray._private.node.Node.start_raylet": ["services.start_raylet(", "runtime_env_agent_port=", "all_processes["],
    "ray._private.services.start_raylet": [
        *("start_ray_process(", "RAYLET_EXECUTABLE", "get_dashboard_dependency_error(", "--dashboard_agent_command"),
        *("--metrics-agent-port", "--metrics_export_port"),
    ],
    "ray._private.services.start_ray_process": ["ConsolePopen(", "process=process"],
    "ray._private.worker.init": ['"_temp_dir"', "utils.get_entrypoint_name()"],
    "ray._private.worker._maybe_modify_runtime_env": ["ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"],
    "ray._private.worker.connect": ["print_to_stdstream", "worker.gcs_client ="],
    "ray._private.worker.print_worker_logs": ["print_file", "ignore_prefix", '"raylet"', '"autoscaler"'],
    "ray._private.worker.Worker.print_logs": ["self._filter_logs_by_job"],
    "ray._private.state.actors": ["actor_id"],
    "ray._private.state.GlobalState._gen_actor_info": ['"State"'],
    "ray.actor.ActorHandle": ["def _actor_id("],
    "ray.serve.context._get_global_client": ["raise_if_no_controller_running"],
    "ray.serve.handle._DeploymentHandleBase": ["self.deployment_id", "def deployment_name("],
    "ray.serve._private.client.ServeControllerClient.__init__": ["self._controller:"],
    "ray.serve._private.common.DeploymentTargetInfo": ["running_replicas:"],
    "ray.serve._private.common.ReplicaID": ["unique_id:"],
    "ray.serve._private.common.RunningReplicaInfo": ["replica_id:", "replica_metadata:"],
    "ray.serve._private.long_poll.LongPollClient": [
        *("host_actor:", "key_listeners:", "call_in_event_loop:", "client_id:", "def stop("),
    ],
    "ray.serve._private.replica": ["add_port_to_grpc_server(self._server,"],
    "ray.train.v2.api.data_parallel_trainer.DataParallelTrainer": [
        *("self._create_default_callbacks()", "PlacementGroupCleanerCallback("),
    ],
}
# The members of compiled classes, which have no source to read.
COMPILED = [
    "ray._raylet.AuthenticationTokenLoader.reset_cache",
    "ray._raylet.InnerGcsClient.internal_kv_get",
    "ray._raylet.InnerGcsClient.get_cluster_status",
    "ray.core.generated.autoscaler_pb2.NodeState.RAY_NODE_TYPE_NAME_FIELD_NUMBER",
    "ray.core.generated.autoscaler_pb2.GetClusterStatusReply.AUTOSCALING_STATE_FIELD_NUMBER",
    "ray.core.generated.autoscaler_pb2.AutoscalingState.INFEASIBLE_GANG_RESOURCE_REQUESTS_FIELD_NUMBER",
    "ray.core.generated.autoscaler_pb2.GangResourceRequest.DETAILS_FIELD_NUMBER",
]
# These exist only on an instance that `ray.init` makes, so RELIED_ON and COMPILED cover them.
SET_BY_RAY_INIT = ("ray._private.worker.global_worker.gcs_client", "ray._private.worker.global_worker.node.")


@cache
def product_files():
    folders = ("actors", "dashboards", "outrider", "pipelines", "platform", "tuning")
    return {path.resolve() for folder in folders for path in (ROOT / folder).rglob("*.py")}


def ray_names(path):
    """The dotted names of Ray's that a file imports, reads, assigns, or patches with `overrides.attribute`."""
    nodes, imported = list(ast.walk(ast.parse(path.read_text()))), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    used = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "overrides.attribute":
            used.append(f"{ast.unparse(node.args[0])}.{getattr(node.args[1], 'value', '')}")
    chains = [name.partition(".") for name in used if re.fullmatch(r"[\w.]+", name)]
    names = {*imported.values(), *(f"{imported[first]}.{rest}" for first, _, rest in chains if first in imported)}
    return {name for name in names if name.startswith("ray.")}


def test_only_compat_uses_private_names():
    files = [path for path in product_files() if re.search(r"(import|from) ray\b", path.read_text())]
    assert [path for path in files if any(map(PRIVATE.match, ray_names(path)))] == [COMPAT]


@pytest.mark.slow
def test_every_name_that_compat_uses_exists():
    names = ray_names(COMPAT)
    assert {"ray._private.node.Node.start_monitor", "ray._private.utils.get_entrypoint_name"} <= names
    for name in [*COMPILED, *(name for name in names if not name.startswith(SET_BY_RAY_INIT))]:
        pkgutil.resolve_name(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", RELIED_ON)
def test_ray_still_works_as_compat_assumes(name):
    source = inspect.getsource(pkgutil.resolve_name(name))
    assert [text for text in RELIED_ON[name] if text not in source] == []


@pytest.mark.slow
def test_ray_still_reads_every_variable_that_outrider_sets():
    """Ray's C++ settings are in the raylet's binary, without the prefix."""
    variables = {name for path in product_files() for name in re.findall(r"\bRAY_\w+", path.read_text())}
    folder = Path(ray.__file__).parent
    known = b"".join(path.read_bytes() for path in (folder / "core/src/ray/raylet/raylet", *folder.rglob("*.py")))
    assert "RAY_worker_niceness" in variables
    assert [name for name in variables if (name if name.isupper() else name[4:]).encode() not in known] == []
