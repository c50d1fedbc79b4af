"""One engine, as Ray Serve runs it. Nothing here imports torch or the hub until it has its caller's environment."""

import asyncio
import gc
import math
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray
from ray.serve._private import replica as serve_replica

from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError, OutriderError
from outrider.serve.deployment.autoscaling import METRIC
from outrider.serve.deployment.environment import DeploymentEnvironment
from outrider.serve.imports import gc_paused

if TYPE_CHECKING:
    from outrider.serve.async_engine import AsyncEngine
    from outrider.serve.deployment.replica_server import ReplicaServer

_WARM_UP_TOKENS = 8
_MAX_STEP_S = 0.2  # so that another request's prompt holds up a stream for well under half a second


class EngineReplica:
    _station: "ReplicaServer | None" = None

    async def __init__(  # type: ignore[misc]
        self, config: DecoderConfig, max_queue: int, interval_s: float, sharers: int, environment: DeploymentEnvironment
    ) -> None:
        """`sharers` devices divide the cluster's cores, unless the decoder says how many threads it wants."""
        await environment.apply()
        confine_grpc()
        with gc_paused():
            from outrider.serve.deployment.replica_server import ReplicaServer

        self._model = config.model_source
        runner, self._window = await asyncio.to_thread(_load, config, max_queue, interval_s, sharers)
        gc.freeze()  # a full collection of all that torch imported would stall every stream
        self._station = ReplicaServer(runner, ray.util.get_node_ip_address())

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve hands this to whoever follows the deployment, and keeps it out of its status and its config."""
        assert self._station
        return {"door": self._station.endpoint, "model": self._model, "window": self._window}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        load = self._station.engine.stats if self._station else None
        return {METRIC: load.num_running + load.num_waiting if load else 0}

    async def check_health(self) -> None:
        if self._station and (failure := self._station.engine.failure):
            raise OutriderError(failure)

    async def __del__(self) -> None:
        """Serve awaits this when it stops a replica."""
        if self._station:
            await self._station.close()


def confine_grpc() -> None:
    """Once its constructor returns, a replica opens a gRPC port on every interface. Keep it to the node's address."""
    bind, host = serve_replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    serve_replica.add_port_to_grpc_server = lambda server, _: bind(server, address)


def _load(config: DecoderConfig, max_queue: int, interval_s: float, sharers: int) -> tuple["AsyncEngine", int]:
    from outrider.pipelines.decoder import Decoder
    from outrider.pipelines.registry.method import find_method
    from outrider.pipelines.workers.executor import ExecutorOverrides
    from outrider.platform.profiling.machine import default_threads
    from outrider.platform.prompts import Prompt
    from outrider.platform.sampling.params import SamplingParams
    from outrider.serve.async_engine import AsyncEngine, warm_up_grammars

    nodes = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
    if sharers > max(nodes, 1):  # Serve spreads replicas over the nodes
        config = replace(config, threads=max(1, default_threads() // math.ceil(sharers / max(nodes, 1))))
    decoder = Decoder(config, ExecutorOverrides(max_step_s=_MAX_STEP_S))
    try:
        decoder.start()
        # The window may be too short even for this, and a scorer may know only its own kind of question.
        with suppress(OutriderError if find_method(config.method).family == "guided" else InputError):
            decoder.outputs(
                [decoder.make_job(Prompt(0, "", text="Hello."), SamplingParams(max_tokens=_WARM_UP_TOKENS))]
            )
        decoder.start()  # afresh, so that no cache or drafter remembers that
        warm_up_grammars(decoder)
        return AsyncEngine(decoder, max_queue, interval_s=interval_s), decoder.max_model_len
    except BaseException:
        decoder.close()
        raise
