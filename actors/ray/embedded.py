"""A private Ray instance: on loopback, behind a token, contacting nothing and leaving nothing behind."""

import logging
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants

from outrider.actors import overrides
from outrider.actors.ray.compat import minimal_node
from outrider.actors.ray.reaper import Reaper
from outrider.actors.ray.worker_logs import forwarding_worker_logs

_OBJECT_STORE_BYTES = 100 * 2**20  # roles exchange tokens, not weights
_LONGEST_TEMP_PATH = 20  # a socket's path may have 103 bytes, and about 80 come after this


@contextmanager
def run_embedded_ray() -> Iterator[None]:
    """Run Ray for the length of the block. On Linux its processes die with the thread that enters."""
    tokens = ray._raylet.AuthenticationTokenLoader.instance()
    with ExitStack() as stack:
        folder = _make_folder()
        janitor = Reaper(folder)
        stack.callback(janitor.stop)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        # Ray keeps the first token it sees. Ours must neither yield to an earlier one nor outlive this instance.
        tokens.reset_cache()
        stack.callback(tokens.reset_cache)
        stack.callback(ray.shutdown, wait_for_processes=True)
        _start(folder)
        node = ray._private.worker.global_worker.node
        [raylet] = node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
        janitor.watch_children_of(raylet.process.pid)
        stack.enter_context(forwarding_worker_logs(Path(node.get_logs_dir_path())))
        yield


def _start(folder: Path) -> None:
    home = str(Path.home())
    # Unless this file is in its home, the head asks the clouds' metadata addresses where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with (
        overrides.environment(
            HOME=str(folder),
            PYTHONUSERBASE=site.getuserbase(),  # `pip install --user` packages are otherwise sought under HOME
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # makes the node's address 127.0.0.1, on Linux too
            RAY_IGNORE_UNHANDLED_ERRORS="1",
        ),
        minimal_node(),
        # These two were read from the environment when Ray was imported, perhaps by the user.
        overrides.attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
        overrides.attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),  # would install packages
    ):
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            resources={"TPU": 0},  # a node that finds TPUs asks the metadata address about them
            runtime_env={"env_vars": {"HOME": home}},
            logging_level=logging.CRITICAL,
            log_to_driver=False,
            _temp_dir=str(folder / "r"),
        )


def _make_folder() -> Path:
    parent = tempfile.gettempdir()
    if len(parent.encode()) > _LONGEST_TEMP_PATH:
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="outrider", dir=parent))
