"""Predicts the speed-ups of the parallel methods on their papers' hardware, and prints the papers' own beside them.

The real engine and drafters run on a simulated clock. A forward pass takes the time of a stated cost curve, and its
tokens are replayed from a small pair of models, so the acceptance rate is that pair's. The host takes no time.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from common import report_progress, save
from overlap import replay_jobs, replay_parser

from outrider.dashboards import terminal
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.platform.backends.simulated.replay import Recording, ReplayLoader
from outrider.platform.config import DecoderConfig
from outrider.platform.profiling.cost import CostTable, ModelProfile
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.replay.recording import record_locally
from outrider.tuning.replay.simulation import SimulatedPlacement

H100_FLOPS = 0.5 * 989e12  # half of the card's peak for dense bf16
_WIDTHS = [1, 8, 16, 32, 64, 128, 256, 512]


def roofline(one_row_s: float, parameters: float, gpus: int = 1) -> ModelProfile:
    """A pass takes the time of one row, plus the arithmetic of its further rows at `H100_FLOPS`."""
    seconds = [one_row_s + (rows - 1) * 2 * parameters / (gpus * H100_FLOPS) for rows in _WIDTHS]
    table = CostTable(_WIDTHS, seconds, 0, 0, 0)
    return ModelProfile(f"{one_row_s * 1e3:.3g} ms for one row", table, table, table)


class Row(NamedTuple):
    """A method, whose figure is the best of `configs`, and the speed-up that its paper reports."""

    name: str
    configs: list[MethodConfig]
    published: str = ""


@dataclass(frozen=True)
class Setup:
    """A paper's hardware. The target's time for one row is that of the paper's own plain decoding."""

    name: str
    target: ModelProfile
    draft: ModelProfile
    acceptance: float  # of the drafter's first choice, fitted to the paper's figure in the first row
    rows: list[Row]


SETUPS = [
    Setup(
        "Llama-3.1-70B on 4 H100s, Llama-3.2-1B on a fifth",
        roofline(1 / 54.7, 70.6e9, gpus=4),
        roofline(1.5e-3, 1.24e9),  # assumed: 2.5 GB of weights at half of the card's 3.35 TB/s
        0.86,
        [
            Row("speculative", [MethodConfig("speculative", {"draft_length": n}) for n in range(3, 10)], "2.96"),
            Row("pearl", [MethodConfig("pearl")], "up to 3.79, on other set-ups"),
            Row("specbranch", [MethodConfig("specbranch")], "1.8 to 4.5, on other set-ups"),
            Row(
                "saguaro, the authors' sizes",
                [MethodConfig("saguaro", {"draft_length": 7, "fan_out": "uniform"})],
                "4.68",
            ),
            Row("saguaro", [MethodConfig("saguaro")]),
        ],
    ),
    Setup(
        "Qwen3.5-4B in stages, one GPU each, and the module on another",
        roofline(1 / 35, 4e9),
        roofline(3 / 32 / 35, 0.4e9),  # the module has 3 layers, and the target 32
        0.81,
        [
            Row("spd, 8 stages", [MethodConfig("spd", {"stages": 8})], "3.39 in theory, 2.53 measured"),
            Row("spd, 4 stages", [MethodConfig("spd", {"stages": 4})], "2.64 in theory, 2.27 measured"),
        ],
    ),
]


def with_acceptance(recordings: dict[str, Recording], acceptance: float) -> dict[str, Recording]:
    """Makes the drafter's first choice right at this share of the rows, at random. Wrong rows get recorded ranks.

    If the recorded drafter was never wrong, the right token is its second choice. If it was always wrong or always
    right, both kinds of row draw on the same recorded confidences.
    """
    random, draft = np.random.default_rng(0), dict(recordings["draft"])
    rows = {key: recordings["target"][key][0][0] for key in draft}
    is_right = {key: draft[key][0][0] == token for key, token in rows.items()}
    ranks = [
        draft[key][0].index(token) if token in draft[key][0] else len(draft[key][0])
        for key, token in rows.items()
        if not is_right[key]
    ] or [1]
    recorded = [draft[key][1] for key in rows]
    confidences = {
        right: [draft[key][1] for key in rows if is_right[key] == right] or recorded for right in (False, True)
    }
    chosen = (random.permutation(len(rows)) < acceptance * len(rows)).tolist()
    for (key, token), right in zip(rows.items(), chosen, strict=True):
        tokens = [other for other in draft[key][0] if other != token]
        tokens.insert(0 if right else random.choice(ranks), token)
        own = confidences[right][random.integers(len(confidences[right]))]
        draft[key] = [*tokens, *tokens][: len(own)], own
    return recordings | {"draft": draft}


def decode_seconds(made: Decoder, config: MethodConfig, jobs: list[Job]) -> float:
    """The simulated time from each reply's first token to its last, which is what the papers time."""
    made.start(method=config.method, options=config.options)
    return sum(output.stats.decode_s for output in made.outputs(jobs))


def predict(config: DecoderConfig, setup: Setup, recordings: dict[str, Recording], jobs: list[Job]) -> list[float]:
    """The speed-up over plain decoding of each of the set-up's rows."""
    profiles = {"target": setup.target, "draft": setup.draft}
    loaders = {role: ReplayLoader(recordings[role], profile) for role, profile in profiles.items()}
    with Decoder(config, SimulatedPlacement().overrides(loaders)) as made:
        plain = decode_seconds(made, MethodConfig("plain"), jobs)
        return [plain / min(decode_seconds(made, each, jobs) for each in row.configs) for row in setup.rows]


def compare(config: DecoderConfig, recordings: dict[str, Recording], jobs: list[Job]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    recorded = np.mean(
        [tokens[0] == recordings["target"][key][0][0] for key, (tokens, _) in recordings["draft"].items()]
    )
    for done, setup in enumerate(SETUPS):
        report_progress(setup.name, done, len(SETUPS))
        own, fitted = (
            predict(config, setup, each, jobs) for each in (recordings, with_acceptance(recordings, setup.acceptance))
        )
        figures = list(zip(setup.rows, own, fitted, strict=True))
        print(f"{setup.name}. Target: {setup.target.description}. Drafter: {setup.draft.description}.")
        terminal.show_table(
            ["method", f"predicted, acceptance {recorded:.2f} (recorded)", f"predicted, {setup.acceptance}", "paper"],
            ([row.name, f"{a:.2f}", f"{b:.2f}", row.published] for row, a, b in figures),
        )
        rows += (
            {"setup": setup.name, "method": row.name, "recorded": a, "fitted": b, "published": row.published}
            for row, a, b in figures
        )
    return rows


def main() -> None:
    args = replay_parser(__doc__).parse_args()
    config, jobs = replay_jobs(args)
    rows = compare(replace(config, placement="ray", max_batch=1), record_locally(config, jobs), jobs)
    save(args.out, {"rows": rows})


if __name__ == "__main__":
    main()
