"""Runs the parallel methods with real models, and reports speed on this machine, hit rates and tokens per cycle."""

from dataclasses import asdict
from pathlib import Path

from common import by_task, parser, report_progress, save

from outrider.cli.flags import parse_pairs
from outrider.dashboards import terminal
from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.platform.sampling.params import SamplingParams
from outrider.tuning.bench.run import run_bench
from outrider.tuning.bench.workload import LoadPattern, Workload
from outrider.tuning.method_config import resolve_method_configs


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("prompts", type=Path, help="Spec-Bench's question.jsonl, or any prompt file")
    flags.add_argument("--methods", nargs="+", default=["speculative", "pearl", "specbranch", "saguaro", "spd"])
    flags.add_argument("--set", action="append", metavar="KEY=VALUE", help="an option of the methods that have it")
    flags.add_argument("--placement", default="ray", help="local is quicker where only the counts are wanted")
    flags.add_argument("--temperature", type=float, default=0, help="the sampling temperature")
    flags.add_argument("--concurrency", type=int, default=1, help="requests in flight")
    flags.add_argument("--each", type=int, default=1, help="the number of prompts from each task")
    flags.add_argument("--max-tokens", type=int, default=128, help="the most tokens in a reply")
    flags.add_argument("--seed", type=int, default=0, help="chooses the prompts")
    args = flags.parse_args()
    prompts, setups = (
        by_task(args.prompts, args.each, args.seed),
        resolve_method_configs(args.methods, parse_pairs("--set", args.set)),
    )
    params = SamplingParams(max_tokens=args.max_tokens, temperature=args.temperature)

    with Decoder(DecoderConfig(args.model, "plain", args.draft or None, placement=args.placement)) as decoder:
        work = Workload.build(decoder, prompts, params, LoadPattern(args.concurrency))
        run = run_bench(decoder, setups, work, progress=report_progress)
    save(args.out, {"rows": [asdict(row) for row in run.rows], "conditions": run.conditions})
    terminal.show_comparison(run)
    for row in run.rows:
        if lookups := row.counters.get("cache_lookups"):
            print(f"{row.method}: hit rate {row.counters['cache_hits'] / lookups:.1%}")
        if cycles := row.counters.get("cycles"):  # a reply's first token comes from the prefill, and takes no cycle
            stages = sum(worker != "draft" for worker in run.conditions["hosts"][row.method])
            print(
                f"{row.method}: {stages} stages * tokens / cycles = {stages * (row.tokens - len(prompts)) / cycles:.2f}"
            )


if __name__ == "__main__":
    main()
