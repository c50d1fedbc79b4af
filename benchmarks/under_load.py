"""Measures auto against plain decoding at several temperatures and concurrencies, to see if auto is ever slower."""

from dataclasses import asdict
from itertools import product
from pathlib import Path

from common import by_task, decoder_config, parser, report_progress, save

from outrider.dashboards import formatting, terminal
from outrider.pipelines.decoder import Decoder
from outrider.platform.sampling.params import SamplingParams
from outrider.tuning.bench.run import run_bench
from outrider.tuning.bench.workload import LoadPattern, Workload
from outrider.tuning.method_config import resolve_method_configs


def main() -> None:
    flags = parser(__doc__, tunable=True)
    flags.add_argument("prompts", type=Path, help="Spec-Bench's question.jsonl, or any prompt file")
    flags.add_argument("--temperature", type=float, nargs="+", default=[0, 1], help="the values to measure")
    flags.add_argument("--concurrency", type=int, nargs="+", default=[1, 4, 16], help="the values to measure")
    flags.add_argument("--each", type=int, default=3, help="the number of prompts from each task")
    flags.add_argument("--max-tokens", type=int, default=128, help="the most tokens in a reply")
    flags.add_argument("--repeats", type=int, default=1, help="runs over the prompts")
    flags.add_argument("--seed", type=int, default=0, help="the seed for choosing the prompts")
    args = flags.parse_args()
    prompts, method_configs = by_task(args.prompts, args.each, args.seed), resolve_method_configs(["auto"], {})

    results, table = [], []
    with Decoder(decoder_config(args)) as decoder:
        for temperature, load in product(args.temperature, args.concurrency):
            params = SamplingParams(max_tokens=args.max_tokens, temperature=temperature)
            workload = Workload.build(decoder, prompts, params, LoadPattern(load))
            run = run_bench(decoder, method_configs, workload, repeats=args.repeats, progress=report_progress)
            plain, auto = run.rows
            results.append({"rows": [asdict(plain), asdict(auto)], "conditions": run.conditions})
            save(args.out, {"runs": results})
            worst = min(filter(None, auto.speedup_by_category.values()), default=None)
            speeds = [formatting.format_number(row.tokens_per_s, ".1f") for row in (plain, auto)]
            speedups = [formatting.format_speedup(auto), formatting.format_number(worst)]
            table.append([f"{temperature:g}", str(load), *speeds, *speedups, f"{auto.identical:.0%}"])
    terminal.show_table(["temperature", "concurrency", "plain", "auto", "speed-up", "worst task", "identical"], table)


if __name__ == "__main__":
    main()
