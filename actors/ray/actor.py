"""The actor that holds one role.

This module travels to the worker by value and imports nothing of outrider's at the top. The worker therefore takes on
the caller's import path and environment first, before any library that reads its settings on import.
"""

import gc
import os
import pickle
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import ray

_PREFIXES = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "MLFLOW_", "OUTRIDER_")
_NAMES = {
    "XDG_CACHE_HOME",
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
}


@dataclass(frozen=True, repr=False)
class WorkerEnv:
    """What a role would have found in the caller's process.

    The variables hold access tokens, so they go as an argument: a `runtime_env` is kept in Ray's records, and has
    any `$` in its values expanded.
    """

    variables: dict[str, str]
    directory: Path
    import_path: list[str]

    @classmethod
    def capture(cls) -> Self:
        return cls(_forwarded_variables(), Path.cwd(), [str(Path(entry).absolute()) for entry in sys.path])

    def apply(self) -> None:
        os.environ.update(self.variables)
        sys.path[:0] = [entry for entry in self.import_path if entry not in sys.path]
        if self.directory.is_dir():  # another node may not have it
            os.chdir(self.directory)


def _forwarded_variables() -> dict[str, str]:
    names = (name for name in os.environ if name.startswith(_PREFIXES) or name.upper() in _NAMES)
    return {name: os.environ[name] for name in names if name != "OUTRIDER_API_KEY"}  # which no role needs


class WorkerActor:
    """Ray is asked only for the address and the priority. Calls to the role come over the channel."""

    def __init__(self, surroundings: WorkerEnv, gpus: str | None, key: bytes, frozen_s: float, recipe: bytes) -> None:
        surroundings.apply()
        if gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus
        from outrider.actors.rpc.server import RpcServer

        self._server = RpcServer(ray.util.get_node_ip_address(), key, frozen_s)
        threading.Thread(target=self._serve, args=(recipe,), name="outrider-role", daemon=True).start()

    def address(self) -> tuple[str, int]:
        return self._server.address

    def niceness(self) -> int:
        return os.nice(0)

    def _serve(self, recipe: bytes) -> None:
        try:
            self._server.serve(lambda: _build(recipe))
        except BaseException:  # such as a role's `sys.exit`, after which heartbeats would keep its callers waiting
            traceback.print_exc()
        finally:
            os._exit(1)


def _build(recipe: bytes) -> object:
    """Reading the recipe imports the role's libraries. Their objects last, so the collector need never walk them."""
    gc.disable()
    try:
        factory, args = pickle.loads(recipe)
    finally:
        gc.freeze()
        gc.enable()
    return factory(*args)


def visible_gpus() -> str:
    return os.environ["CUDA_VISIBLE_DEVICES"]
