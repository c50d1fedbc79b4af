"""Every exact method that the given models can run, at its defaults: tokens per pass, and speed against plain."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from common import by_task, decoder_config, parser, report_progress, save

from outrider.dashboards import formatting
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

_HEAT = 5  # methods that share a run of plain, so that the machine's drift between them stays small


def entrants(model: str, draft: str, heads: list[str]) -> list[tuple[str, list[str]]]:
    """Heats: a draft, and the methods that use it or need none."""
    names = [
        method.name
        for method in all_methods()
        if draft and method.has_drafter and method.exactness == "exact" and method.default_requirements.draft.any_model
    ]
    heats = [(draft, names[start : start + _HEAT]) for start in range(0, len(names), _HEAT)]
    for name in heads:
        if not (head := open_head(name, Checkpoint(model))):
            raise SystemExit(f"{name} is not a trained head.")
        heats.append((name, [method_for_head(head)]))
    return heats


def main() -> None:
    flags = parser(__doc__, tunable=True)
    flags.add_argument("prompts", type=Path, help="Spec-Bench's question.jsonl, or any prompt file")
    flags.add_argument("--heads", nargs="*", default=[], help='trained for the target. With --draft "", only these run')
    flags.add_argument("--each", type=int, default=1, help="prompts of each task")
    flags.add_argument("--max-tokens", type=int, default=64, help="in a reply")
    flags.add_argument("--turn", type=int, default=2, help="prompts that a method answers at a go, and learns from")
    flags.add_argument("--seed", type=int, default=0, help="chooses the prompts")
    args = flags.parse_args()
    prompts, params = by_task(args.prompts, args.each, args.seed), SamplingParams(max_tokens=args.max_tokens)

    rows = list[SummaryRow]()
    for draft, methods in entrants(args.model, args.draft, args.heads):
        with Decoder(decoder_config(args, draft=draft)) as decoder:
            workload = Workload.build(decoder, prompts, params)
            runners = {
                name: partial(measure.run_workload, decoder, own)
                for name, own in resolve_method_configs(methods, {}).items()
            }
            rows += summarize(run_interleaved(runners, workload, progress=report_progress, turn=args.turn), ())[1:]
            save(
                args.out,
                {
                    "rows": [asdict(row) for row in rows],
                    "conditions": describe_conditions(decoder.model_info, workload),
                },
            )

    print("| Method | Tokens/pass | Against `plain` (95%) | Identical |\n|---|---|---|---|")
    for row in sorted(rows, key=lambda row: -(row.speedup or 0)):
        cells = (
            formatting.format_number(row.tokens_per_pass),
            formatting.format_speedup(row),
            formatting.format_number(row.identical, ".0%"),
        )
        print(f"| `{row.method}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
