"""The cost of serving: the same requests go to `outrider serve` and to an engine in this process, in turns.

While it is the engine's turn, the server and all of its Ray are suspended. The client shares the server's cores.
"""

import json
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from common import parser, report_progress, save
from servers import NAME, outrider_server

from outrider.dashboards import terminal
from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.platform.prompts import BUILT_IN, Prompt, load_prompts
from outrider.platform.sampling.params import SamplingParams

SETTLE_S = 0.3  # for the timers that fell due while the server was suspended
_IDLE_S = 5


class Turn(NamedTuple):
    texts: list[str]
    first_token_s: float  # of the first request to have one
    seconds: float


class Server:
    def __init__(self, pid: int, address: str) -> None:
        root = psutil.Process(pid)
        self._address, self._processes = address, [root, *root.children(recursive=True)]

    def turn(self, prompts: list[Prompt], params: SamplingParams, model: str = NAME) -> Turn:
        with ThreadPoolExecutor(len(prompts)) as clients:
            start = time.perf_counter()
            replies = list(clients.map(lambda prompt: self._ask(model, prompt, params), prompts))
        return Turn([text for text, _ in replies], min(at for _, at in replies) - start, time.perf_counter() - start)

    def cpu_seconds(self) -> Counter[str]:
        spent = Counter[str]()
        for process in filter(psutil.Process.is_running, self._processes):
            spent["gateway" if process is self._processes[0] else _label(process)] += sum(process.cpu_times()[:2])
        return spent

    @contextmanager
    def suspended(self) -> Iterator[None]:
        running = list(filter(psutil.Process.is_running, self._processes))
        try:
            for process in running:
                process.suspend()
            yield
        finally:
            for process in running:
                process.resume()
        time.sleep(SETTLE_S)

    def _ask(self, model: str, prompt: Prompt, params: SamplingParams) -> tuple[str, float]:
        body = {"model": model, "messages": [{"role": "user", "content": prompt.text}], "stream": True}
        body |= {name: getattr(params, name) for name in ("max_tokens", "temperature", "ignore_eos", "cache_salt")}
        text, first = "", None
        with closing(HTTPConnection(self._address)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
            for line in connection.getresponse():
                if line.startswith(b"data: {") and (
                    piece := json.loads(line[6:])["choices"][0]["delta"].get("content")
                ):
                    text, first = text + piece, first or time.perf_counter()
        assert first, "the server refused the request"
        return text, first


def _label(process: psutil.Process) -> str:
    words = process.cmdline() or ["ended"]
    return next((Path(word).stem for word in words if word.endswith(".py")), Path(words[0]).name[:20])


@contextmanager
def serving(*flags: str) -> Iterator[Server]:
    with outrider_server(*flags) as (url, pid):
        yield Server(pid, url.removeprefix("http://"))


def local_turn(decoder: Decoder, prompts: list[Prompt], params: SamplingParams) -> Turn:
    texts, first, start = [""] * len(prompts), 0.0, time.perf_counter()
    for index, piece in decoder.stream([decoder.make_job(prompt, params) for prompt in prompts]):
        texts[index] += piece.text
        first = first or (time.perf_counter() if piece.text else 0)
    return Turn(texts, first - start, time.perf_counter() - start)


def main() -> None:
    flags = parser(__doc__)
    flags.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct", draft=None)
    flags.add_argument("--method", default="plain", help="the method on both sides")
    flags.add_argument("--concurrency", type=int, nargs="+", default=[1, 4], help="numbers of concurrent streams")
    flags.add_argument("--turns", type=int, default=12, help="turns for each side")
    flags.add_argument("--max-tokens", type=int, default=64, help="tokens in a reply. A turn must take under 10 s")
    flags.add_argument("--stream-interval", help="the server's --stream-interval")
    args = flags.parse_args()
    prompts, salts = [prompt for prompt in load_prompts(BUILT_IN) if prompt.text], map(str, count())
    params, rows = SamplingParams(max_tokens=args.max_tokens, ignore_eos=True), []
    decoding = ["--model", args.model, "--method", args.method, *(["--draft", args.draft] if args.draft else [])]
    decoding += ["--stream-interval", args.stream_interval] if args.stream_interval else []

    with Decoder(DecoderConfig(args.model, args.method, args.draft)) as decoder:
        local_turn(decoder, prompts[:1], params)
        with serving(*decoding) as server:
            server.turn(prompts[:1], params)
            before = server.cpu_seconds()
            time.sleep(_IDLE_S)
            idle = {name: 1e3 * spent / _IDLE_S for name, spent in (server.cpu_seconds() - before).items()}
            for concurrency in args.concurrency:
                pairs, cpu = [], Counter[str]()
                for turn in range(args.turns):
                    report_progress(f"{concurrency} at once", turn, args.turns)
                    batch = [prompts[(turn * concurrency + n) % len(prompts)] for n in range(concurrency)]
                    fresh = replace(params, cache_salt=next(salts))  # so that neither side has seen the prompts
                    with server.suspended():
                        time.sleep(SETTLE_S)  # both sides start from rest
                        local = local_turn(decoder, batch, fresh)
                    before = server.cpu_seconds()
                    pairs.append((local, server.turn(batch, fresh)))
                    cpu += server.cpu_seconds() - before
                rows.append(_row(pairs, cpu, concurrency, tokens=args.turns * concurrency * args.max_tokens))

    save(args.out, {"rows": rows, "idle_cpu_ms_per_s": idle, "flags": vars(args) | {"out": None}})
    figures = [name for name in rows[0] if name != "cpu_ms_per_token"]
    terminal.show_table([""] * (1 + len(rows)), [[name, *(f"{r[name]:.4g}" for r in rows)] for name in figures])
    terminal.show_table(
        ["CPU ms", "each idle second", *(f"each token, {row['concurrency']} at once" for row in rows)],
        [
            [name, f"{idle.get(name, 0):.1f}", *(f"{row['cpu_ms_per_token'].get(name, 0):.3f}" for row in rows)]
            for name in sorted({*idle, *rows[0]["cpu_ms_per_token"]})
        ],
    )


def _row(pairs: list[tuple[Turn, Turn]], cpu: Counter[str], concurrency: int, tokens: int) -> dict:
    local, served = (sum(turn.seconds for turn in side) for side in zip(*pairs, strict=True))
    ratios = [own.seconds / other.seconds for own, other in pairs]
    return {
        "concurrency": concurrency,
        "in_process_tokens_per_s": tokens / local,
        "http_tokens_per_s": tokens / served,
        "ratio": local / served,
        "lowest_turn": min(ratios),
        "median_turn": median(ratios),
        "highest_turn": max(ratios),
        "added_first_token_ms": 1e3 * median(other.first_token_s - own.first_token_s for own, other in pairs),
        "identical": sum(own.texts == other.texts for own, other in pairs) / len(pairs),
        "cpu_ms_per_token": {name: 1e3 * spent / tokens for name, spent in cpu.items()},
    }


if __name__ == "__main__":
    main()
