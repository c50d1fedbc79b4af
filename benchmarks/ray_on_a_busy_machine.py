"""How much longer `outrider generate --placement ray` takes beside busy processes than on an idle machine.

    python benchmarks/ray_on_a_busy_machine.py

The time is that of the whole command: starting Ray, loading the models and decoding 8 tokens.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def seconds(command: list[str], busy: int) -> float:
    with busy_processes(busy):
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        elapsed = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr)
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--draft", default=SMOL)
    parser.add_argument("--busy", type=int, default=2, help="the number of busy processes")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    command = [sys.executable, "-m", "outrider", "generate", "Why is the sky blue?", "--max-tokens", "8"]
    command += ["--placement", "ray", "--model", args.model, "--draft", args.draft]

    seconds(command, busy=0)  # fetches the weights and measures the cost curves
    pairs = [(seconds(command, busy=0), seconds(command, args.busy)) for _ in range(args.repeats)]
    idle, loaded = map(statistics.median, zip(*pairs, strict=True))
    print(f"idle: {idle:.1f} s; beside {args.busy} busy processes: {loaded:.1f} s; {loaded / idle:.2f} times as long")
    print("each pair:", ", ".join(f"{alone:.1f} and {beside:.1f} s" for alone, beside in pairs))


if __name__ == "__main__":
    main()
