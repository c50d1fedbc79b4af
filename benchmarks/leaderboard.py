"""Measures every exact method that the given models can run, at its defaults, against plain decoding."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from common import by_task, decoder_config, parser, report_progress, save

from outrider.dashboards.formatting import format_number, format_speedup
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.registry.method import all_methods
from outrider.pipelines.speculative.head_detection import method_for_head, open_head
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.sampling.params import SamplingParams
from outrider.tuning.bench import measure
from outrider.tuning.bench.conditions import describe_conditions
from outrider.tuning.bench.measure import run_interleaved
from outrider.tuning.bench.summary import SummaryRow, summarize
from outrider.tuning.bench.workload import Workload
from outrider.tuning.method_config import resolve_method_configs

_GROUP_SIZE = 5  # methods that share a run of plain, so that the machine drifts little


def method_groups(model: str, draft: str, heads: list[str]) -> list[tuple[str, list[str]]]:
    """The groups to measure. Each is a draft model or head, with methods that use it or need no draft."""
    names = [
        method.name
        for method in all_methods()
        if draft and method.has_drafter and method.exactness == "exact" and method.default_requirements.draft.any_model
    ]
    groups = [(draft, names[start : start + _GROUP_SIZE]) for start in range(0, len(names), _GROUP_SIZE)]
    for name in heads:
        if not (head := open_head(name, Checkpoint(model))):
            raise SystemExit(f"{name} is not a trained head.")
        groups.append((name, [method_for_head(head)]))
    return groups


def main() -> None:
    flags = parser(__doc__, tunable=True)
    flags.add_argument("prompts", type=Path, help="Spec-Bench's question.jsonl, or any prompt file")
    flags.add_argument("--heads", nargs="*", default=[], help='draft heads. With --draft "", only these run')
    flags.add_argument("--each", type=int, default=1, help="the number of prompts from each task")
    flags.add_argument("--max-tokens", type=int, default=64, help="the most tokens in a reply")
    flags.add_argument("--turn", type=int, default=2, help="prompts that a method answers in one turn")
    flags.add_argument("--seed", type=int, default=0, help="the seed for choosing the prompts")
    args = flags.parse_args()
    prompts, params = by_task(args.prompts, args.each, args.seed), SamplingParams(max_tokens=args.max_tokens)

    rows = list[SummaryRow]()
    for draft, methods in method_groups(args.model, args.draft, args.heads):
        with Decoder(decoder_config(args, draft=draft)) as decoder:
            workload = Workload.build(decoder, prompts, params)
            runners = {
                name: partial(measure.run_workload, decoder, config)
                for name, config in resolve_method_configs(methods, {}).items()
            }
            rows += summarize(run_interleaved(runners, workload, progress=report_progress, turn=args.turn), ())[1:]
            conditions = describe_conditions(decoder.model_info, workload)
            save(args.out, {"rows": [asdict(row) for row in rows], "conditions": conditions})

    print("| Method | Tokens/pass | Against `plain` (95%) | Identical |\n|---|---|---|---|")
    for row in sorted(rows, key=lambda row: -(row.speedup or 0)):
        print(
            f"| `{row.method}` | {format_number(row.tokens_per_pass)} | {format_speedup(row)} | {row.identical:.0%} |"
        )


if __name__ == "__main__":
    main()
