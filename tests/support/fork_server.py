"""Starts the workers of the tests' Ray clusters as forks of one process that has imported Ray, torch and transformers.

A worker otherwise spends five seconds of a core on those imports. The forks run Ray's own scripts, with the arguments,
environment and files that the raylet gave, and import outrider for themselves. Tests of how a worker starts, and those
that run the command line, do not use the fork server.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from contextlib import contextmanager
from functools import cache
from pathlib import Path

SCRIPTS = {"setup_worker_path": "setup_worker.py", "worker_path": "default_worker.py"}
PRELOADED = [
    *("ray", "torch", "pytest", "pyarrow.parquet", "optuna", "fastapi"),
    *("transformers.models.auto.tokenization_auto", "transformers.models.llama.modeling_llama"),
]


@cache
def worker_scripts():
    """The settings that make a Ray node use the fork server, which starts now and ends with this process."""
    folder = Path(tempfile.mkdtemp(prefix="forks", dir="/tmp"))
    for name in SCRIPTS.values():
        (folder / name).symlink_to(Path(__file__).with_name("fork_client.py"))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen(64)
        server = subprocess.Popen(
            [sys.executable, "-P", "-u", __file__, str(listener.fileno()), folder],
            env=os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(server.communicate)
    return {setting: str(folder / name) for setting, name in SCRIPTS.items()}


@contextmanager
def forked_workers():
    """An embedded Ray that starts within the block uses the fork server."""
    from ray._private.node import Node

    from outrider.actors import overrides

    scripts, start_raylet = worker_scripts(), Node.start_raylet

    def with_scripts(node, *args):
        node._ray_params.update(**scripts)
        start_raylet(node, *args)

    with overrides.attribute(Node, "start_raylet", with_scripts):
        yield


def _serve(listener, folder):
    """Returns only in a fork, with its request and files. A fork is killed when its client ends."""
    forks = {}
    while sys.stdin not in (ready := select.select([sys.stdin, listener, *forks], [], [])[0]):
        for client in forks.keys() & ready:
            _end(forks.pop(client))
            client.close()
        if listener in ready:
            client = listener.accept()[0]
            files = socket.recv_fds(client, 1, 4)[1]
            with client.makefile() as stream:
                request = stream.readline()
            if not (pid := os.fork()):
                for connection in (listener, client, *forks):
                    connection.close()
                return json.loads(request), files
            forks[client] = pid
            for file in files:
                os.close(file)
    for pid in forks.values():
        _end(pid)
    shutil.rmtree(folder)
    os._exit(0)


def _end(pid):
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _run_script(request, files):
    import ray
    import torch

    os.setpgid(0, 0)  # the raylet kills a worker's process group
    *standard, running = files
    for number, file in enumerate(standard):
        os.dup2(file, number)
        os.close(file)
    os.set_inheritable(running, True)  # setup_worker.py replaces itself with the next client
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    warnings._processoptions(filter(None, os.environ.get("PYTHONWARNINGS", "").split(",")))
    torch.seed()
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))))
    sys.argv = request["argv"]
    runpy.run_path(str(Path(ray.__file__).parent / "_private/workers" / sys.argv[0]), run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    _run_script(*_serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]))
