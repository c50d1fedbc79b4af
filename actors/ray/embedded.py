"""The embedded Ray: a private instance on loopback, behind a token, which contacts nothing and leaves no files."""

import logging
import secrets
import shutil
import site
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray

from outrider.actors import overrides
from outrider.actors.ray import compat
from outrider.actors.ray.reaper import Reaper

_OBJECT_STORE_BYTES = 100 * 2**20  # workers exchange tokens, not weights
_MAX_TEMP_PATH = 20  # bytes. A socket's path may have 103, and Ray adds about 80
_LOG_DELAY_S = 1  # Ray's log monitor polls ten times a second, and less often on a busy machine


@contextmanager
def run_embedded_ray() -> Iterator[None]:
    """Runs Ray for the length of the block. On Linux, Ray's processes die with the thread that enters the block."""
    temp = tempfile.gettempdir()
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="outrider", dir=temp if len(temp.encode()) <= _MAX_TEMP_PATH else "/tmp"))
        reaper = Reaper(folder)
        stack.callback(reaper.stop)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        # This instance's token must replace any earlier token, and must not outlive the instance.
        compat.forget_auth_token()
        stack.callback(compat.forget_auth_token)
        stack.callback(ray.shutdown, wait_for_processes=True)
        reaper.watch_children_of(_start(folder))
        stack.callback(_wait_for_worker_logs, folder)
        yield


def _wait_for_worker_logs(folder: Path) -> None:
    """Gives Ray time to forward what a worker has just written to standard error, such as the cause of its crash."""
    written = max((log.stat().st_mtime for log in folder.glob("r/session_latest/logs/worker-*.err")), default=0)
    time.sleep(max(0, min(_LOG_DELAY_S, written + _LOG_DELAY_S - time.time())))


def _start(folder: Path) -> int:
    """Starts Ray, and returns the raylet's pid."""
    home = str(Path.home())
    # Unless this file is in its home, the head asks the clouds' metadata addresses where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with overrides.environment(
        HOME=str(folder),
        PYTHONUSERBASE=site.getuserbase(),  # `pip install --user` packages are otherwise sought under HOME
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # makes the node's address 127.0.0.1, on Linux too
        RAY_IGNORE_UNHANDLED_ERRORS="1",
    ):
        return compat.start_loopback_node(
            folder / "r",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            resources={"TPU": 0},  # a node that finds TPUs asks the metadata address about them
            runtime_env={"env_vars": {"HOME": home}},
            logging_level=logging.CRITICAL,
        )
