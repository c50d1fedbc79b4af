"""`outrider serve`: the replicas on Ray Serve, and the gateway in this process.

Serve's proxy would add a hop to every token, and on a shared cluster its address is not this command's to choose.
"""

import asyncio
import gc
import logging
import os
import re
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import ray
import uvicorn
import uvloop
from ray import serve

from outrider.actors.factory import open_placement
from outrider.actors.placement import Timeouts
from outrider.actors.ray.low_overhead import low_overhead_ray
from outrider.pipelines.decoder import Decoder
from outrider.platform.core.errors import InputError, OutriderError
from outrider.serve.deployment.application import (
    LOW_OVERHEAD_SERVE,
    engine_deployments,
    initial_devices,
    with_pinned_revisions,
    with_resolved_device,
)
from outrider.serve.deployment.environment import DeploymentEnvironment
from outrider.serve.deployment.gateway import frontend_decoder, watch_replicas
from outrider.serve.openai import create_app
from outrider.serve.settings import ServerSettings

log = logging.getLogger(__name__)

_SILENT = {"log_level": "CRITICAL", "enable_access_log": False}
_KEEP_ALIVE_S = 90  # longer than clients and load balancers keep theirs, or they would send on one as it closes


def run_standalone(
    settings: ServerSettings, listener: socket.socket, keys: Sequence[str], announce: Callable[[], None]
) -> None:
    """Serves one decoder until SIGTERM or Ctrl-C."""
    [offer] = map(with_pinned_revisions, settings.offers)
    config, is_private = offer.decoder, (os.environ.get("RAY_ADDRESS") or "local") == "local"
    decoder = Decoder(config) if is_private else frontend_decoder(config)
    decoder.check_weights("draft" in decoder.check(config))  # a download shows its progress here, and not in a replica
    patience = Timeouts(config.actor_timeout_s, config.autoscale_timeout_s)
    # Ray would keep the command line, with any --api-key in it, as the job's name, and show it to the whole cluster.
    ray._private.utils.get_entrypoint_name = lambda: "outrider serve"
    with ExitStack() as stack:
        signal.signal(signal.SIGINT, _interrupt_once)
        stack.enter_context(low_overhead_ray(**LOW_OVERHEAD_SERVE) if is_private else open_placement("ray"))
        offer = with_resolved_device(offer)
        with open_placement("ray", patience) as trial:  # Serve would wait for ever for devices that are not there
            trial.reserve(initial_devices(offer, decoder))
        log.info("Loading %s", config.model)
        name = f"outrider-{socket.gethostname()}-{listener.getsockname()[1]}"
        if not is_private:
            stack.callback(_withdraw, name, started_serve=not serve.context._get_global_client(False))
        handle = _deploy(replace(settings, offers=[offer]), name)
        uvloop.run(_answer(settings, decoder, handle, listener, keys, announce))


def _interrupt_once(*_: object) -> None:
    """Ends the start-up. A further Ctrl-C is ignored, since it would break off the stopping of Ray."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def _deploy(settings: ServerSettings, name: str) -> Any:
    logging.getLogger("ray.serve").disabled = True
    environment = DeploymentEnvironment.with_secrets_by_reference()
    [replicas] = engine_deployments(settings, environment, logging_config=_SILENT, max_constructor_retry_count=1)
    own = {"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore::DeprecationWarning"}}}  # Ray warns of its own calls
    serve.start(proxy_location="Disabled", logging_config=_SILENT, controller_options=own)
    ray._private.worker.global_worker._filter_logs_by_job = True  # Serve asks for the output of the whole cluster
    try:
        return serve.run(replicas, name=name, route_prefix=None)
    except RuntimeError as error:
        failed = serve.status().applications[name].deployments.values()
        raise _cause("\n".join(each.message for each in failed) or str(error)) from None


def _cause(status: str) -> OutriderError:
    """Serve reports a replica's exception as the text of its traceback."""
    if found := re.findall(r"^[\w.]*?(\w+(?:Error|Exception)): (.+)$", status, re.MULTILINE):
        kind, message = found[-1]
        return InputError(message) if kind == "InputError" else OutriderError(f"A replica could not start: {message}")
    return OutriderError(f"A replica could not start: {status}")


def _withdraw(name: str, started_serve: bool) -> None:
    if serve.context._get_global_client(False):
        serve.delete(name)
        if started_serve and not serve.status().applications:
            serve.shutdown()


class _DrainingServer(uvicorn.Server):
    """A server that closes its connections after `drain_s` or a second Ctrl-C, so handlers end as at a disconnect.

    uvicorn itself would cancel the handlers, and log a traceback for each.
    """

    def __init__(self, config: uvicorn.Config, drain_s: float) -> None:
        super().__init__(config)
        self._drain_s = drain_s

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining, deadline = asyncio.create_task(super().shutdown(sockets)), time.monotonic() + self._drain_s
        while not draining.done() or self.server_state.tasks:
            if self.force_exit or time.monotonic() >= deadline:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
            await asyncio.sleep(0.05)
        await draining


async def _answer(
    settings: ServerSettings,
    decoder: Decoder,
    handle: Any,
    listener: socket.socket,
    keys: Sequence[str],
    announce: Callable[[], None],
) -> None:
    async with watch_replicas({settings.offers[0].name: decoder}, [handle]) as served:
        config = uvicorn.Config(
            create_app(served, settings.limits, keys, settings.single_tenant),
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        server = _DrainingServer(config, settings.drain_s)
        # uvicorn stops gracefully on either signal, and then raises it again for the handler that it found.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, server.handle_exit)
        gc.freeze()  # a full collection of all that torch imported would stall every stream
        # Connections inherit this option. Without it, those that the server closes block the port for a minute.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen(config.backlog)
        announce()
        await server.serve([listener])
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # or a late Ctrl-C would kill the interpreter as it exits
