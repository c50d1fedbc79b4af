"""Checks the speed-up that `outrider tune` promised against `outrider serve`, on prompts that tune never saw.

One server has the folder's best.yaml, and the other has untuned `auto` on the same models. They take turns, one
streamed request at a time. The client times the decoding as the sweep does: from a reply's first token to its last.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import Request, urlopen

import numpy as np
from common import report_progress, save
from servers import NAME, outrider_server

from outrider.dashboards import terminal
from outrider.platform.prompts import Prompt, load_prompts
from outrider.tuning.results.files import read_results


class Reply(NamedTuple):
    text: str
    tokens: int  # after the first
    seconds: float


def stream(url: str, prompt: Prompt, sampling: dict[str, Any]) -> Reply:
    messages = prompt.messages or [{"role": "user", "content": prompt.text}]
    body = {"model": NAME, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    body |= {name: sampling[name] for name in ("max_tokens", "temperature", "seed")}
    request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request) as response:
        chunks = [(time.perf_counter(), json.loads(line[5:])) for line in response if line.startswith(b"data: {")]
    texts = [(at, text) for at, chunk in chunks for each in chunk["choices"] if (text := each["delta"].get("content"))]
    (ended, last), started = chunks[-1], texts[0][0]
    return Reply("".join(text for _, text in texts), last["usage"]["completion_tokens"] - 1, ended - started)


def speedup(pairs: np.ndarray) -> float:
    """`pairs` is [prompts, server, (tokens, seconds)]."""
    (tuned_tokens, tuned_s), (untuned_tokens, untuned_s) = pairs.sum(0)
    return tuned_tokens / tuned_s / (untuned_tokens / untuned_s)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("results", type=Path, help="the --out of a tune with one request at a time")
    flags.add_argument("prompts", type=Path, help="rows of the same log that tune was not given")
    flags.add_argument("--limit", type=int, default=32, help="how many of those rows are sent")
    flags.add_argument("--out", type=Path, help="a JSON file for the results")
    args = flags.parse_args()
    final = read_results(args.results).final
    conditions, prompts = final.conditions, load_prompts(args.prompts)[: args.limit + 1]
    [current] = (row for row in final.rows if row.method == conditions["current"])
    promised, models = final.winner.tokens_per_s / current.tokens_per_s, conditions["models"]
    untuned = ["--model", models["target"]["name"], *(["--draft", models["draft"]["name"]] * ("draft" in models))]

    pairs = []
    with (
        outrider_server("--config", str(args.results / "best.yaml"), "--single-tenant") as (tuned_url, _),
        outrider_server(*untuned, "--single-tenant") as (untuned_url, _),
    ):
        for index, prompt in enumerate(prompts):
            order = (tuned_url, untuned_url)[:: 1 if index % 2 else -1]
            replies = {url: stream(url, prompt, conditions["sampling"]) for url in order}
            pairs.append((replies[tuned_url], replies[untuned_url]))
            report_progress("requests", index + 1, len(prompts))
    pairs = pairs[1:]  # the first is a warm-up
    times = np.array([[(reply.tokens, reply.seconds) for reply in pair] for pair in pairs])
    resampled = np.random.default_rng(0).integers(len(times), size=(2000, len(times)))
    low, high = np.percentile([speedup(times[rows]) for rows in resampled], (2.5, 97.5))
    results = {
        "promised speed-up": round(promised, 3),
        "served speed-up (95%)": f"{speedup(times):.3f} ({low:.2f}-{high:.2f})",
        "served over promised": round(speedup(times) / promised, 3),
        "tokens/s promised, served": f"{final.winner.tokens_per_s:.1f}, {np.divide(*times[:, 0].sum(0)):.1f}",
        "identical replies": f"{sum(a.text == b.text for a, b in pairs)} of {len(pairs)}",
    }
    save(args.out, results)
    terminal.show_table(["", ""], [[key, str(value)] for key, value in results.items()])


if __name__ == "__main__":
    main()
