"""Plots score against tokens per round for LoPA and Fast-dLLM at several thresholds, on a `train denoiser` model."""

import argparse
from pathlib import Path

from common import report_progress, save
from matplotlib.figure import Figure

from outrider.dashboards import terminal
from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.platform.prompts import load_prompts
from outrider.platform.sampling.params import SamplingParams
from outrider.tuning.bench.run import run_bench
from outrider.tuning.bench.workload import Workload
from outrider.tuning.method_config import MethodConfig

THRESHOLDS = (0.3, 0.4, 0.5, 0.6, 0.9)
CURVES = {
    "fast-dllm": MethodConfig("fast-dllm"),
    "lopa, 2 branches": MethodConfig("lopa", {"branches": 2}),
    "lopa, 4 branches": MethodConfig("lopa", {"branches": 4}),
    "lopa, 4, finishing freely": MethodConfig("lopa", {"branches": 4, "finish_threshold": 0}),
}


def plot(points: dict[str, tuple[float, float]], path: Path) -> None:
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for curve in CURVES:
        axes.plot(*zip(*(points[f"{curve} at {t}"] for t in THRESHOLDS), strict=True), marker="o", label=curve)
    axes.axhline(points["plain"][1], color="grey", linestyle=":", label="plain")
    axes.set(xlabel="tokens a round, against plain", ylabel="tasks solved, %")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("model", type=Path, help="a folder with the denoiser and its prompts.jsonl")
    flags.add_argument("--plot", type=Path, help="an SVG or PNG file")
    flags.add_argument("--out", type=Path, help="a JSON file for the results")
    args = flags.parse_args()
    method_configs = {name: MethodConfig(name) for name in ("plain", "dllm-self-speculative")}
    for curve, method_config in CURVES.items():
        method_configs |= {
            f"{curve} at {t}": MethodConfig(method_config.method, method_config.options | {"threshold": t})
            for t in THRESHOLDS
        }
    with Decoder(DecoderConfig(str(args.model), "plain")) as decoder:
        workload = Workload.build(decoder, load_prompts(args.model / "prompts.jsonl"), SamplingParams())
        run = run_bench(decoder, method_configs, workload, progress=report_progress)
    terminal.show_comparison(run)
    points = {row.method: (row.tokens_per_pass / run.rows[0].tokens_per_pass, 100 * row.score) for row in run.rows}
    save(args.out, {"points": points, "conditions": run.conditions})

    if args.plot:
        plot(points, args.plot)


if __name__ == "__main__":
    main()
