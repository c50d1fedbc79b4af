"""A real server on a tiny model, under stress: a long prompt among streams, an overload, and a long mixed run."""

import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import median

import aiohttp
import psutil
from common import parser, save
from prometheus_client.parser import text_string_to_metric_families
from servers import NAME, outrider_server

from outrider.tuning.verify.tiny_models import tiny_checkpoint

_MAX_MODEL_LEN = 16384
_SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
_TOOL = {"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}
_EXTRAS = [
    {},
    {"n": 3},
    {"stop": ["a", "zz"], "presence_penalty": 1},
    {"logprobs": True, "top_logprobs": 3},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": _SCHEMA}}},
    {"tools": [_TOOL], "tool_choice": "required"},
]
_FAULTS = [
    {"max_tokens": -1},
    {"messages": "hello"},
    {"temperature": "hot"},
    {"model": "another"},
    {"logit_bias": {"99999": 1}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "nope"}}}},
    {"messages": [{"role": "user", "content": "x" * _MAX_MODEL_LEN}]},
]
_BROKEN = [b"", b"{", b"\xff\xfe", b"[]", b"[" * 5000]


def chat(text: str, **more: object) -> dict:
    return {"model": NAME, "messages": [{"role": "user", "content": text}], "max_tokens": 32, "seed": 1} | more


async def send(session: aiohttp.ClientSession, body: dict | bytes, times: list | None = None) -> tuple[int, bytes]:
    data, received = body if isinstance(body, bytes) else json.dumps(body), b""
    async with session.post("/v1/chat/completions", data=data, headers={"Content-Type": "application/json"}) as reply:
        async for chunk in reply.content.iter_any():
            received += chunk
            if times is not None:
                times.append(time.perf_counter())
        return 500 if reply.status == 200 and b'data: {"error"' in received else reply.status, received


async def gauge(session: aiohttp.ClientSession, name: str) -> float:
    async with session.get("/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    return max(sample.value for family in families for sample in family.samples if sample.name == name)


async def long_prompt(session: aiohttp.ClientSession) -> dict:
    times = [[] for _ in range(4)]
    bodies = [chat(str(n), stream=True, ignore_eos=True, max_tokens=_MAX_MODEL_LEN - 64) for n in range(len(times))]
    streams = [asyncio.create_task(send(session, *pair)) for pair in zip(bodies, times, strict=True)]
    await asyncio.sleep(0.3)
    start = time.perf_counter()
    await send(session, chat("long " * (_MAX_MODEL_LEN // 6), max_tokens=1))
    end = time.perf_counter()
    assert not any(stream.done() for stream in streams), "the streams must outlast the prompt"
    for stream in streams:
        stream.cancel()
    gaps = [b - a for own in times for a, b in pairwise([start, *(t for t in own if start < t < end), end])]
    return {"prefill_s": end - start, "longest_gap_s": max(gaps)}


async def overload(session: aiohttp.ClientSession, clients: int) -> dict:
    async def timed(body: dict) -> tuple[int, float, bytes]:
        start = time.perf_counter()
        status, received = await send(session, body)
        return status, time.perf_counter() - start, received

    bodies = [chat(f"client {n}", max_tokens=256, ignore_eos=True) for n in range(clients)]
    results = await asyncio.gather(*map(timed, bodies))
    shed = [seconds for status, seconds, _ in results if status == 429]
    served = [(body, own) for body, (status, _, own) in zip(bodies, results, strict=True) if status == 200][::8]
    pairs = [(own, (await send(session, body))[1]) for body, own in served]
    return {
        "statuses": Counter(status for status, *_ in results),
        "median_s": median(seconds for status, seconds, _ in results if status == 200),
        "slowest_refusal_s": max(shed, default=None),
        "same_as_alone": Counter(json.loads(a)["choices"] == json.loads(b)["choices"] for a, b in pairs),
    }


async def mixed(session: aiohttp.ClientSession, pid: int, count: int) -> dict:
    async def one(index: int) -> None:
        rng = random.Random(index)
        body = chat("abc " * rng.randrange(1, 40), stream=rng.random() < 0.5, seed=index) | rng.choice(_EXTRAS)
        if index % 10 == 0:
            status, _ = await send(session, rng.choice([*_BROKEN, *(chat("a") | fault for fault in _FAULTS)]))
            outcomes[f"malformed: {status}"] += 1
        elif index % 5 == 1:
            endless = chat(str(index), stream=body["stream"], ignore_eos=True, max_tokens=_MAX_MODEL_LEN - 64)
            try:
                status, _ = await asyncio.wait_for(send(session, endless), rng.uniform(0, 0.2))
                outcomes[f"answered before it could disconnect: {status}"] += 1
            except TimeoutError:
                outcomes["disconnected"] += 1
        else:
            outcomes[f"sound: {(await send(session, body))[0]}"] += 1
        if (index + 1) % (count // 5) == 0:
            root = psutil.Process(pid)
            memory.append(round(sum(own.memory_full_info().pss for own in (root, *root.children(True))) / 1e6))

    async def client() -> None:
        for index in indices:
            await one(index)

    outcomes, memory, indices = Counter(), [], iter(range(count))
    await asyncio.gather(*(client() for _ in range(16)))
    await asyncio.sleep(1)
    left = {name: await gauge(session, f"vllm:{name}") for name in ("kv_cache_usage_perc", "num_requests_running")}
    return {"outcomes": outcomes, "memory_mb_by_fifth": memory} | left


async def soak(url: str, pid: int, clients: int, requests: int) -> dict:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        return {
            "long prompt": await long_prompt(session),
            "overload": await overload(session, clients),
            "mixed": await mixed(session, pid, requests),
        }


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--clients", type=int, default=256, help="clients in the overload run")
    flags.add_argument("--requests", type=int, default=2000, help="requests in the mixed run")
    flags.add_argument("--max-queue", default="64", help="the server's --max-queue, which the clients should exceed")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, config = (
            tiny_checkpoint(Path(folder), max_position_embeddings=_MAX_MODEL_LEN),
            Path(folder, "decoder.yaml"),
        )
        config.write_text(json.dumps({"model": model, "threads": 1, "cache_tokens": 4 * _MAX_MODEL_LEN}))
        with outrider_server("--config", str(config), "--max-queue", args.max_queue) as (url, pid):
            results = asyncio.run(soak(url, pid, args.clients, args.requests))
    save(args.out, results)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
