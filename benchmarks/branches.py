"""Times LoPA's branches on Ray actors. Each denoiser replays a tiny model's outputs in a set time per branch."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from common import save

from outrider.dashboards import terminal
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.workers.executor import ExecutorOverrides
from outrider.platform.backends.loader import ModelPlan, load_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Readout, Segment
from outrider.platform.sampling.params import SamplingParams
from outrider.tuning.verify.tiny_models import tiny_denoiser


@dataclass(frozen=True)
class ReplayingLoader:
    """A model loader. The model computes each distinct pass once, and later sleeps `seconds` for each segment."""

    seconds: float

    def __call__(self, checkpoint: Checkpoint, plan: ModelPlan, layers: range | None) -> Model:
        model = load_model(checkpoint, plan, layers)
        run, seen = model.run, {}

        def replay(segments: Sequence[Segment]) -> list[Readout]:
            end = time.perf_counter() + self.seconds * len(segments)
            if (key := tuple((own.positions[0], *own.tokens) for own in segments)) not in seen:
                seen[key] = run(segments)
            else:
                time.sleep(max(0, end - time.perf_counter()))
            return seen[key]

        model.run = replay
        return model


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    flags.add_argument("--branch-ms", type=float, default=20, help="the time of one branch's forward pass")
    flags.add_argument("--out", type=Path, help="a JSON file for the figures")
    args = flags.parse_args()
    job, rows = (list(range(64)), SamplingParams(max_tokens=256, ignore_eos=True, seed=0)), []
    with TemporaryDirectory() as folder:
        model = tiny_denoiser(Path(folder), "block", num_hidden_layers=1)
        for branches, devices in [(1, 1), (4, 1), (4, 2), (4, 4)]:
            options = {"branches": branches, "block_size": 32}
            config = DecoderConfig(model, "lopa", options=options, placement="ray", devices=devices)
            with Decoder(
                config, ExecutorOverrides({"target": ReplayingLoader(args.branch_ms / 1e3)}, traced=True)
            ) as decoder:
                decoder.outputs([job])  # records the passes, so that four actors need no cores when they are timed
                [output] = decoder.outputs([job])
                waits = [event.details["bytes"] for event in decoder.timeline()["target"] if event.kind == "wait"]
            round_ms = 1e3 * (output.stats.prefill_s + output.stats.decode_s) / output.stats.target_passes
            rows.append(
                [branches, devices, round_ms, round_ms / (rows[0][2] if rows else round_ms), median(waits or [0])]
            )
    headers = ["branches", "actors", "ms a round", "against one on one", "bytes a call, both ways"]
    terminal.show_table(headers, ([f"{cell:.4g}" for cell in row] for row in rows))
    save(args.out, {"rows": [dict(zip(headers, row, strict=True)) for row in rows]})


if __name__ == "__main__":
    main()
