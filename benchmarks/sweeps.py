"""Measures sweeps: replayed trials against real trials, the winner against a whole grid, and scaling on tiny models."""

import json
import resource
import time
from contextlib import suppress
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.parquet as pq
import yaml
from common import by_task, parser, report_progress, save

from outrider.dashboards.report.page import write_report
from outrider.pipelines.decoder import Decoder
from outrider.tuning.bench.run import run_bench
from outrider.tuning.bench.workload import Workload
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.sweep.config import SweepConfig, read_sweep
from outrider.tuning.sweep.run import run_sweep
from outrider.tuning.verify.tiny_models import tiny_checkpoint

GRID = {
    "speculative": {"draft_length": [1, 2, 3, 5, 8], "min_confidence": 0},
    "prompt-lookup": {"draft_length": [2, 5, 12], "min_ngram": 2, "max_ngram": 3},
}


class SearchFinished(Exception):
    """Raised to stop a sweep before its finalists are measured."""


def sweep_in(folder: Path, name: str, settings: dict[str, Any]) -> SweepConfig:
    (folder / f"{name}.yaml").write_text(yaml.safe_dump({"methods": list(GRID), "prompts": "prompts.jsonl"} | settings))
    return read_sweep(folder / f"{name}.yaml")


def search(folder: Path, sweep: SweepConfig, finalists: bool = False) -> tuple[list[dict[str, Any]], float]:
    """Runs the sweep. Returns its trials, and the seconds from starting the worker to the end of the last trial."""
    marks = []

    def progress(description: str, done: int, total: int) -> None:
        if description.startswith(("loading", "measuring the finalists")):
            report_progress(f"{sweep.name}: {description}", done, total)
            marks.append(time.perf_counter())
        if len(marks) == 2 and not finalists:
            raise SearchFinished

    with suppress(SearchFinished):
        run_sweep(sweep, str(folder / sweep.name), write_report, progress)
    return pq.read_table(folder / sweep.name / "trials.parquet").to_pylist(), marks[1] - marks[0]


def against_real(folder: Path, base: dict[str, Any]) -> dict[str, Any]:
    small = base | {"space": GRID, "trials": 100, "prune": False}
    real, _ = search(folder, sweep_in(folder, "real", small | {"replay": False}))
    replayed, _ = search(folder, sweep := sweep_in(folder, "replayed", small), finalists=True)
    _, hundred_s = search(folder, sweep_in(folder, "hundred", base | {"trials": 100, "prune": False}))
    replayed_by_point = {(row["method"], row["options"]): row for row in replayed}
    pairs = [(replayed_by_point[row["method"], row["options"]], row) for row in real]

    best = yaml.safe_load((folder / "replayed" / "best.yaml").read_text())
    method_configs = {"plain": MethodConfig("plain")} | {
        f"{m} {o}": MethodConfig(m, json.loads(o)) for m, o in replayed_by_point
    }
    with Decoder(sweep.decoder) as decoder:
        workload = Workload.build(decoder, sweep.holdout_prompts, sweep.params)
        speeds = {row.method: row.tokens_per_s for row in run_bench(decoder, method_configs, workload, repeats=2).rows}
    [winner] = (
        name for name, each in method_configs.items() if each == MethodConfig(best["method"], best.get("options", {}))
    )
    return {
        "same passes": all(replay["tokens_per_pass"] == measured["tokens_per_pass"] for replay, measured in pairs),
        "replayed speed / real": [
            round(replay["tokens_per_s"] / measured["tokens_per_s"], 3) for replay, measured in pairs
        ],
        "100 replayed trials, loading and recording included, s": hundred_s,
        "100 real trials at the grid's mean, s": 100
        * fmean(row["seconds"] for row in real[1:]),  # trial 0 also runs plain
        "between real trials, s": fmean(b["started"] - a["started"] - a["seconds"] for a, b in pairwise(real)),
        "winner": winner,
        "winner / the grid's best, on unseen prompts": speeds[winner] / max(speeds.values()),
        "grid": speeds,
    }


def at_scale(folder: Path, prompts: int, trials: int) -> dict[str, Any]:
    rows = (json.dumps({"prompt": f"say {number} and {number} again"}) for number in range(prompts))
    (folder / "prompts.jsonl").write_text("\n".join(rows))
    models = {"model": tiny_checkpoint(folder / "target"), "draft": tiny_checkpoint(folder / "draft", blur=0.03)}
    settings = {"decoder": models | {"threads": 1}, "sampling": {"max_tokens": 8}, "trials": trials, "workers": 1}
    start = time.perf_counter()
    ended, search_s = search(folder, sweep_in(folder, "scale", settings), finalists=True)
    tenth = len(ended) // 10
    return {
        "whole sweep, s": time.perf_counter() - start,
        "search, s": search_s,
        "s a trial, second tenth": (ended[2 * tenth]["started"] - ended[tenth]["started"]) / tenth,
        "s a trial, last tenth": (ended[-1]["started"] - ended[-1 - tenth]["started"]) / tenth,
        "the driver's peak memory, MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
        "report, MB": (folder / "scale" / "report.html").stat().st_size / 1e6,
    }


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("prompts", type=Path, nargs="?", help="Spec-Bench's question.jsonl, or any prompt file")
    flags.add_argument("--each", type=int, default=2, help="the number of prompts from each task")
    flags.add_argument("--max-tokens", type=int, default=64, help="the most tokens in a reply")
    flags.add_argument("--scale", type=int, nargs=2, metavar=("PROMPTS", "TRIALS"), help="in place of a prompt file")
    flags.add_argument("--keep", type=Path, help="an empty folder to leave the sweeps in")
    args = flags.parse_args()
    if bool(args.prompts) == bool(args.scale):
        flags.error("give a prompt file, or --scale")
    with TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        if args.scale:
            found = at_scale(folder, *args.scale)
        else:
            chosen = map(asdict, by_task(args.prompts, args.each, 0))
            rows = ({key: each[key] for key in ("text", "messages", "category") if each[key]} for each in chosen)
            (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
            models = {"model": args.model, "draft": args.draft}
            found = against_real(folder, {"decoder": models, "sampling": {"max_tokens": args.max_tokens}})
    print(json.dumps(found, indent=1))
    save(args.out, found)


if __name__ == "__main__":
    main()
