"""outrider against transformers and llama.cpp: the same weights, prompt ids and threads, greedy, in one run."""

import statistics
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

from common import by_task, decoder_config, parser, report_progress, save

from outrider.dashboards import terminal
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.pipelines.workers.spec import ModelInfo
from outrider.platform.backends.cpu.bindings import load_library
from outrider.platform.backends.cpu.weight_packing import mmap_zeros
from outrider.platform.sampling.params import SamplingParams
from outrider.tuning.bench import measure
from outrider.tuning.bench.conditions import describe_conditions
from outrider.tuning.bench.measure import RepeatedOutputs, TimedOutput, run_interleaved
from outrider.tuning.bench.peers import check_peer
from outrider.tuning.bench.peers.runners import peer_runners
from outrider.tuning.bench.summary import summarize
from outrider.tuning.bench.workload import Workload
from outrider.tuning.method_config import resolve_method_configs


def probe_bandwidth(target: ModelInfo) -> float:
    """Bytes a second for reading as much memory as the weights take, with the best number of streams."""
    memory = mmap_zeros(target.weight_bytes).fill_(1)

    def rate(streams: int) -> float:
        start = time.perf_counter()
        load_library().read(memory.data_ptr(), len(memory), streams, target.threads)
        return len(memory) / (time.perf_counter() - start)

    return max(statistics.median(rate(streams) for _ in range(5)) for streams in (1, 2, 4, 8))


def decode_bandwidth(replies: RepeatedOutputs, jobs: list[Job], weight_bytes: int, slot_bytes: int) -> float:
    """Bytes of weights and cache that one-token steps read in a second."""
    done = [
        (reply, len(job[0]))
        for own in replies
        for reply, job in zip(own, jobs, strict=True)
        if isinstance(reply, TimedOutput)
    ]
    read = sum(r.timed_tokens * (weight_bytes + slot_bytes * (prompt + r.timed_tokens / 2)) for r, prompt in done)
    return read / sum(reply.seconds for reply, _ in done)


def main() -> None:
    flags = parser(__doc__, tunable=True)
    flags.add_argument("prompts", type=Path, help="Spec-Bench's question.jsonl, or any prompt file")
    flags.add_argument("--methods", default="auto", help="ours, besides plain")
    flags.add_argument("--peers", default="transformers,llama.cpp", help="llama.cpp is found through LLAMA_CPP_DIR")
    flags.add_argument("--without", default="", help="variants of the peers to leave out")
    flags.add_argument("--each", type=int, default=2, help="prompts of each task")
    flags.add_argument("--max-tokens", type=int, default=128, help="in a reply")
    flags.add_argument("--repeats", type=int, default=1, help="runs over the prompts")
    flags.add_argument("--seed", type=int, default=0, help="chooses the prompts")
    args = flags.parse_args()
    peers = [name for name in args.peers.split(",") if name]
    for name in peers:
        check_peer(name)
    prompts, params = by_task(args.prompts, args.each, args.seed), SamplingParams(max_tokens=args.max_tokens)

    with Decoder(decoder_config(args, device="cpu")) as decoder:
        workload, method_configs = (
            Workload.build(decoder, prompts, params),
            resolve_method_configs(args.methods.split(","), {}),
        )
        ours = {
            name: partial(measure.run_workload, decoder, method_config)
            for name, method_config in method_configs.items()
        }
        decoder.start(method="auto")  # times the cost curves before any peer takes up memory
        target = decoder.model_info["target"]
        probes = [probe_bandwidth(target)]
        with peer_runners(decoder, peers, workload.jobs) as (others, notes):
            others = {name: peer for name, peer in others.items() if name not in args.without.split(",")}
            # Short turns share the machine's drift fairly. Nothing learned outlasts a turn, which costs us a little.
            replies = run_interleaved(ours | others, workload, args.repeats, report_progress, turn=3)
        probes.append(probe_bandwidth(target))

    rates = {"probe": max(probes)}
    for name, slot_bytes in (("plain", target.slot_bytes), ("llama.cpp", target.slot_bytes // 2)):
        if name in replies:
            rates[name] = decode_bandwidth(replies[name], workload.jobs, target.weight_bytes, slot_bytes)
    rows = summarize(replies, [prompt.category for prompt in prompts])
    record = describe_conditions(decoder.model_info, workload) | {"peers": notes}
    save(args.out, {"rows": [asdict(row) for row in rows], "bandwidth": rates, "probes": probes, "conditions": record})
    terminal.show_rows(rows)
    best = max(rates.values())
    terminal.show_table(
        ["bandwidth", "GB/s", "of the best"], ([k, f"{v / 1e9:.1f}", f"{v / best:.0%}"] for k, v in rates.items())
    )
    print(*(f"{variant}: {note}" for variant, note in notes.items()), sep="\n")


if __name__ == "__main__":
    main()
