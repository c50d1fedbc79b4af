"""How long the command takes to start, and how much memory a reply takes at its peak."""

import json
import os
import statistics
import subprocess
import sys
import time

from common import parser, save

COMMAND = [sys.executable, "-m", "outrider"]
PROMPT = "Explain, step by step, how a compiler turns source code into a program."


def seconds_to_first_byte(*arguments: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        elapsed = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise SystemExit(f"outrider {' '.join(arguments)} failed")
    return elapsed


def peak_bytes(*arguments: str) -> tuple[int, dict]:
    process = subprocess.Popen([*COMMAND, *arguments, "--json"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    output = json.loads(process.stdout.read())
    return os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024), output


def main() -> None:
    args = parser(__doc__).parse_args()
    starts = {"--help": ["--help"], "first token": ["generate", PROMPT, "--model", args.draft, "--max-tokens", "8"]}
    results = {name: statistics.median(seconds_to_first_byte(*own) for _ in range(5)) for name, own in starts.items()}
    print(*(f"{name}: {seconds:.2f} s" for name, seconds in results.items()), sep="\n")

    pair = ["--model", args.model, "--draft", args.draft]
    models = peak_bytes("check", *pair)[1]["models"]
    peak, reply = peak_bytes("generate", PROMPT, *pair, "--max-tokens", "128")
    weights = sum(model["weight_bytes"] for model in models)
    cache = (reply["prompt_tokens"] + len(reply["token_ids"])) * sum(model["cache_bytes_per_token"] for model in models)
    print(f"peak memory: {peak / 1e9:.2f} GB, for {weights / 1e9:.2f} GB of weights and {cache / 1e9:.2f} GB of cache")
    save(args.out, {"seconds": results, "peak_bytes": peak, "weight_bytes": weights, "cache_bytes": cache})


if __name__ == "__main__":
    main()
