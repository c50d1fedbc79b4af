"""Measures `adapt` through `outrider serve`: tokens a pass on unseen requests, the replies, and latency as it learns.

A server with `adapt` gets bursts of traffic with pauses between them, and then prompts that it has never seen. The same
decoder without `adapt` then gets the same requests: the first in the same way, to time them, and the rest together.
"""

import argparse
import json
import tempfile
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import Request, urlopen

import numpy as np
from common import parser, report_progress, save
from prometheus_client.parser import text_string_to_metric_families
from servers import NAME, outrider_server

from outrider.dashboards import terminal
from outrider.platform.prompts import Prompt, load_prompts

_GAUGE = "outrider:adapt_"


class Reply(NamedTuple):
    text: str
    tokens: int
    passes: int
    seconds: float


def ask(
    url: str, prompts: Sequence[Prompt], args: argparse.Namespace, concurrency: int = 0, **fields: Any
) -> list[Reply]:
    def one(prompt: Prompt) -> Reply:
        messages = prompt.messages or [{"role": "user", "content": prompt.text}]
        body = {"model": NAME, "messages": messages, "max_tokens": args.max_tokens, "stats": True, **fields}
        body |= {"temperature": args.temperature, "seed": zlib.crc32(str(prompt.id).encode())}
        request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
        started = time.perf_counter()
        with urlopen(request) as response:
            answer = json.load(response)
        [choice], seconds = answer["choices"], time.perf_counter() - started
        passes = choice["stats"]["target_passes"]
        return Reply(choice["message"]["content"], answer["usage"]["completion_tokens"], passes, seconds)

    with ThreadPoolExecutor(concurrency or args.burst) as threads:
        return list(threads.map(one, prompts))


def gauges(url: str) -> dict[str, float]:
    with urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {each.name.removeprefix(_GAUGE): each.samples[0].value for each in families if each.name.startswith(_GAUGE)}


def tokens_a_pass(replies: Sequence[Reply]) -> float:
    return sum(reply.tokens for reply in replies) / sum(reply.passes for reply in replies)


def p95_ratio(pairs: Sequence[tuple[Reply, Reply]]) -> str:
    if not pairs:
        return "no such request"
    adapting, fixed = np.percentile([(a.seconds, b.seconds) for a, b in pairs], 95, axis=0)
    return f"{adapting / fixed:.3f} ({adapting:.2f} s against {fixed:.2f} s, {len(pairs)} requests)"


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("prompts", type=Path, help="a prompt file of one domain")
    flags.add_argument("--method", default="speculative", help="a method whose counts do not depend on timings")
    flags.add_argument("--minutes", type=float, default=60, help="how long the traffic lasts")
    flags.add_argument("--requests", type=int, help="the most requests in the traffic")
    flags.add_argument("--burst", type=int, default=1, help="requests that arrive together")
    flags.add_argument("--pause", type=float, default=3, help="idle seconds after each burst")
    flags.add_argument("--settle", type=float, default=0, help="the most seconds to wait for the last update")
    flags.add_argument("--unseen", type=int, default=100, help="prompts on which the gain is measured")
    flags.add_argument("--timed", type=int, default=120, help="the first bursts, whose latency is compared")
    flags.add_argument("--max-tokens", type=int, default=128, help="the most tokens in a reply")
    flags.add_argument("--temperature", type=float, default=0, help="the sampling temperature")
    args = flags.parse_args()
    prompts = load_prompts(args.prompts)
    unseen, traffic = prompts[: args.unseen], prompts[args.unseen :][: args.requests]
    bursts = [traffic[start : start + args.burst] for start in range(0, len(traffic), args.burst)]
    decoder = ["--model", args.model, "--draft", args.draft, "--method", args.method, "--single-tenant"]

    adapting, fixed, at_arrival = list[Reply](), list[Reply](), list[dict[str, float]]()
    with (
        tempfile.TemporaryDirectory() as folder,
        outrider_server(*decoder, "--adapt", "--adapt-dir", folder) as (url, _),
    ):
        deadline, num_sent = time.monotonic() + 60 * args.minutes, 0
        while num_sent < len(bursts) and time.monotonic() < deadline:
            at_arrival += [gauges(url)] * len(bursts[num_sent])
            adapting += ask(url, bursts[num_sent], args)
            report_progress(f"with adapt: {at_arrival[-1]}", num_sent := num_sent + 1, len(bursts))
            time.sleep(args.pause)
        deadline = time.monotonic() + args.settle
        while (final := gauges(url))["is_updating"] and time.monotonic() < deadline:
            time.sleep(1)
        after = ask(url, unseen, args, cache_salt="unseen")  # a salt keeps a request out of the training
        report_progress(f"{tokens_a_pass(after):.3f} tokens a pass on unseen prompts: {final}", num_sent, num_sent)
    with outrider_server(*decoder) as (url, _):
        before = ask(url, unseen, args, cache_salt="unseen")
        for done, burst in enumerate(bursts[: min(num_sent, args.timed)], 1):
            time.sleep(min(args.pause, 0.5))  # so that here too a burst finds the engine's threads asleep
            fixed += ask(url, burst, args)
            report_progress("without adapt", done, num_sent)
        num_timed = len(fixed)
        fixed += ask(url, traffic[num_timed : len(adapting)], args, concurrency=32)

    pairs = list(zip(adapting + after, fixed + before, strict=True))
    learning = [(pair, seen) for pair, seen in zip(pairs[:num_timed], at_arrival, strict=False) if seen["is_updating"]]
    results = {
        "requests in the traffic": len(adapting),
        "tokens a pass on unseen prompts, without adapt": round(tokens_a_pass(before), 3),
        "the same, with adapt": round(tokens_a_pass(after), 3),
        "their ratio": round(tokens_a_pass(after) / tokens_a_pass(before), 3),
        "identical replies": f"{sum(a.text == b.text for a, b in pairs)} of {len(pairs)}",
        "p95 latency ratio of requests that arrived during an update": p95_ratio([pair for pair, _ in learning]),
        "the same, before any gain": p95_ratio([pair for pair, seen in learning if not seen["accepted_updates"]]),
        **{f"{_GAUGE}{name}": round(value, 3) for name, value in final.items()},
    }
    save(args.out, results | {"conditions": {key: str(value) for key, value in vars(args).items()}})
    terminal.show_table(["", ""], [[key, str(value)] for key, value in results.items()])


if __name__ == "__main__":
    main()
