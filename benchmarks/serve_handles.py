"""Compares Ray Serve's `DeploymentHandle` with outrider's own connection between the gateway and a replica.

One server has one replica, and offers it over HTTP under three names: through outrider's connection, and through
Serve's router and streaming handle with each of Serve's two transports. The same requests go to each name and to an
engine in this process, in a shuffled order. Serve has its fastest settings, and sends one message a round for a stream.
"""

import argparse
import gc
import os
import random
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import count
from statistics import quantiles
from typing import Any

import uvicorn
import uvloop
from common import DRAFT, parser, report_progress, save
from ray import serve
from serving_overhead import SETTLE_S, Server, Turn, local_turn

from outrider.actors.ray.placement import thread_variables
from outrider.dashboards import terminal
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.platform.config import DecoderConfig
from outrider.platform.prompts import BUILT_IN, load_prompts
from outrider.platform.sampling.params import SamplingParams
from outrider.serve.backend import ServedModel, StreamUpdate
from outrider.serve.deployment.environment import DeploymentEnvironment
from outrider.serve.deployment.gateway import watch_replicas
from outrider.serve.deployment.replica import EngineReplica
from outrider.serve.deployment.standalone import embedded_ray_for_serving
from outrider.serve.openai import create_app

FASTEST_SERVE = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_LOG_TO_STDERR": "0",
}
HANDLE_OPTIONS = {
    "handle, gRPC": {"_by_reference": False, "request_serialization": "pickle", "response_serialization": "pickle"},
    "handle, Ray objects": {"_by_reference": True},
}
LOCAL, PATHS = "in process", ["outrider", *HANDLE_OPTIONS]


class HandleReplica(EngineReplica):
    async def stream(self, jobs: Sequence[Job]) -> AsyncGenerator[StreamUpdate, None]:
        async with aclosing(self._server.engine.stream(jobs)) as updates:
            async for update in updates:
                yield update


class HandleBackend:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def stream(self, jobs: Sequence[Job]) -> AsyncGenerator[StreamUpdate, None]:
        async for update in self._handle.remote(list(jobs)):
            yield update


def run_server(config: DecoderConfig, stream_interval_s: float) -> None:
    silent = {"log_level": "CRITICAL", "enable_access_log": False}
    with embedded_ray_for_serving(), socket.create_server(("127.0.0.1", 0)) as listener:
        serve.start(proxy_location="Disabled", logging_config=silent)
        deployment = serve.deployment(
            HandleReplica,
            ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": thread_variables(None)}},
            max_ongoing_requests=1024,
            health_check_period_s=2,
            logging_config=silent,
        )
        bound = deployment.bind(config, 256, stream_interval_s, 0, DeploymentEnvironment.without_secrets())
        uvloop.run(_serve_http(Decoder(config), serve.run(bound, route_prefix=None), listener))


async def _serve_http(decoder: Decoder, handle: Any, listener: socket.socket) -> None:
    async with watch_replicas({"outrider": decoder}, [handle]) as models:
        for name, options in HANDLE_OPTIONS.items():
            backend = HandleBackend(handle.options(method_name="stream", stream=True, **options))
            models.append(ServedModel(name, decoder, backend))
        server = uvicorn.Server(uvicorn.Config(create_app(models), lifespan="off", log_level="error", access_log=False))
        gc.freeze()
        print(listener.getsockname()[1], flush=True)
        await server.serve([listener])


def main() -> None:
    flags = parser(__doc__)
    flags.set_defaults(model=DRAFT, draft=None)
    flags.add_argument("--method", default="plain", help="the method on every path")
    flags.add_argument("--concurrency", type=int, nargs="+", default=[1, 8], help="numbers of concurrent streams")
    flags.add_argument("--turns", type=int, default=12, help="turns for each path")
    flags.add_argument("--max-tokens", type=int, default=48, help="tokens in a reply. A turn must take under 10 s")
    flags.add_argument("--stream-interval", type=float, default=0, help="seconds between messages; 0 is every round")
    flags.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = flags.parse_args()
    config = DecoderConfig(args.model, args.method, args.draft, device="cpu")
    if args.serve:
        run_server(config, args.stream_interval)
        return

    prompts, salts = [prompt for prompt in load_prompts(BUILT_IN) if prompt.text], map(str, count())
    params, rows = SamplingParams(max_tokens=args.max_tokens, ignore_eos=True), []
    command = [sys.executable, *sys.argv, "--serve"]
    with (
        Decoder(config) as decoder,
        subprocess.Popen(command, env=os.environ | FASTEST_SERVE, stdout=subprocess.PIPE, text=True) as process,
    ):
        try:
            local_turn(decoder, prompts[:1], params)
            server = Server(process.pid, f"127.0.0.1:{int(process.stdout.readline())}")
            for path in PATHS:
                server.turn(prompts[:1], params, path)
            for concurrency in args.concurrency:
                turns = defaultdict(list)
                for turn in range(args.turns):
                    report_progress(f"{concurrency} at once", turn, args.turns)
                    batch = [prompts[(turn * concurrency + n) % len(prompts)] for n in range(concurrency)]
                    for path in random.Random(turn).sample([LOCAL, *PATHS], 1 + len(PATHS)):
                        uncached = replace(params, cache_salt=next(salts))
                        time.sleep(SETTLE_S)
                        if path == LOCAL:
                            with server.suspended():
                                turns[path].append(local_turn(decoder, batch, uncached))
                        else:
                            turns[path].append(server.turn(batch, uncached, path))
                rows += [_row(path, turns[LOCAL], turns[path], args.max_tokens) for path in (LOCAL, *PATHS)]
        finally:
            process.terminate()
    save(args.out, {"rows": rows, "flags": vars(args) | {"out": None}})
    terminal.show_table(list(rows[0]), [[f"{v:.3f}" if type(v) is float else str(v) for v in r.values()] for r in rows])


def _row(path: str, local: list[Turn], served: list[Turn], max_tokens: int) -> dict[str, Any]:
    streams, seconds = len(served[0].texts), sum(turn.seconds for turn in served)
    low, median, high = quantiles(a.seconds / b.seconds for a, b in zip(local, served, strict=True))
    return {
        "path": path,
        "streams": streams,
        "tokens_per_s": len(served) * streams * max_tokens / seconds,
        "ratio": sum(turn.seconds for turn in local) / seconds,
        "lower_quartile": low,
        "median": median,
        "upper_quartile": high,
        "identical": [turn.texts for turn in local] == [turn.texts for turn in served],
    }


if __name__ == "__main__":
    main()
