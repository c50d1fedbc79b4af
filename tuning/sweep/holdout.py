"""Which trials are measured again, on prompts that the search never saw.

The finalists side by side on prompts that the search never saw, and then the best of them under rising load.

What a sweep has to say beside its winner, in the report and at the top of best.yaml.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import OutriderError
from outrider.tuning.bench.comparison import Comparison, tied_with_winner
from outrider.tuning.bench.measure import device_bytes
from outrider.tuning.bench.run import run_bench
from outrider.tuning.bench.summary import SummaryRow
from outrider.tuning.bench.workload import LoadPattern, Workload
from outrider.tuning.method_config import BASELINE, MethodConfig
from outrider.tuning.results.schema import Trial
from outrider.tuning.sweep.config import SweepConfig
from outrider.tuning.sweep.runner import TrialRunner

_TOP_METHODS = 3


def select_top_trials(trials: Sequence[Trial], sweep: SweepConfig) -> dict[str, MethodConfig]:
    """Plain, the best trial of each of the best methods, and a few more. All have the leader's canvas."""

    def method_config(trial: Trial) -> MethodConfig:
        return MethodConfig(trial.method, trial.options, None if sweep.plain.devices is None else trial.devices)

    if not (ranked := sweep.objectives.ranked(trials)):
        raise OutriderError(f"Every trial failed. The first: {trials[0].error}")
    ranked = [trial for trial in ranked if trial.feasible] or ranked[:1]  # the nearest miss shows how far off it is
    plain = sweep.baseline(method_config(ranked[0])) if ranked[0].feasible else sweep.plain
    ranked = [trial for trial in ranked if trial.method != BASELINE and sweep.baseline(method_config(trial)) == plain]
    by_method: dict[str, list[Trial]] = {}
    for trial in ranked:
        by_method.setdefault(trial.method, []).append(trial)

    chosen: dict[str, Trial] = {}
    for method, (best, *others) in list(by_method.items())[:_TOP_METHODS]:
        chosen[method] = best
        # A lossy method's best tends to lie on the very edge of the allowed loss, and new prompts may push it over.
        if method_config(best).exactness == "lossy" and (
            safer := [t for t in others if _closeness_to_plain(t) > _closeness_to_plain(best)]
        ):
            chosen[f"{method} (safer)"] = safer[0]
        elif others and best is ranked[0]:
            chosen[f"{method} (second)"] = others[0]
    for place, name in enumerate(sweep.objectives.names[1:] if ranked else (), 1):  # the other ends of the front
        if (
            end := max(ranked, key=lambda trial: sweep.objectives.signed_values(trial.figures)[place])
        ) not in chosen.values():
            chosen[f"{end.method} (best {name})"] = end
    return {BASELINE: plain} | {name: method_config(trial) for name, trial in chosen.items()}


def _closeness_to_plain(trial: Trial) -> tuple[float, float]:
    return -trial.figures.get("score_loss", 0), trial.figures.get("agreement", 0)


MIN_USEFUL_SPEEDUP = 1.02  # the least speed-up that is worth a method
_CONCURRENCIES, _MIN_PROMPTS = (1, 2, 4, 8, 16, 32, 64), 4


class HoldoutResult(NamedTuple):
    comparison: Comparison
    best: DecoderConfig | None  # unless nothing meets the constraints
    worker_devices: dict[str, str]  # the winner's, each with its device


def evaluate_on_holdout(runner: TrialRunner, method_configs: dict[str, MethodConfig]) -> HoldoutResult:
    sweep = runner.sweep
    comparison = _compare(runner, method_configs, runner.holdout_workload, sweep.settings.repeats)
    floor = (
        None
        if method_configs[BASELINE] == sweep.plain
        else _compare(runner, {BASELINE: sweep.plain}, runner.holdout_workload, 1).rows[0]
    )
    rows = [
        row if row.failed else runner.with_score_loss(row, method_configs[row.method], floor) for row in comparison.rows
    ]
    breaches = {row.method: ", and ".join(own) for row in rows if (own := sweep.objectives.violations(row.metrics))}
    conditions: dict[str, Any] = comparison.conditions | {
        "max_score_loss": sweep.objectives.constraints.get("score_loss")
    }
    if sweep.profile:
        machine = {"hardware": sweep.profile.hardware, "backend": sweep.profile.backend}
        conditions["models"] = {role: own | machine for role, own in conditions["models"].items()}
    if tasks := sweep.settings.lm_eval:
        conditions |= {"lm_eval": vars(tasks), "scorers": {}}
    comparison = replace(
        comparison,
        rows=rows,
        conditions=conditions,
        faults=breaches | comparison.faults,
        objective=sweep.objectives.names[0],
        tie_breakers=sweep.objectives.names[1:],
    )
    if (name := comparison.winner.method) in comparison.faults:
        return HoldoutResult(comparison, None, {})
    decoder, best = runner.decoder_for(method_configs[name], sweep.basis), method_configs[name].apply_to(sweep.decoder)
    decoder.start(**method_configs[name].overrides)
    if limit := sweep.objectives.constraints.get("memory_gb"):  # or the cache would take whatever share it usually does
        room = min(int(limit * 1e9 - weights) // max(1, slot) for weights, slot in device_bytes(decoder))
        best = replace(best, cache_tokens=min(room, decoder.model_info["target"].cache_tokens))
    return HoldoutResult(comparison, best, {worker: seat.device for worker, seat in decoder.placement_plan.items()})


def scan_concurrency(
    runner: TrialRunner, method_config: MethodConfig, lone: list[SummaryRow] | None
) -> dict[int, list[SummaryRow]]:
    """Plain's row and the setup's at each concurrency, until it stops paying or the prompts are too few to go on.

    `lone` are those for one request at a time, if they are known.
    """
    sweep, steps = runner.sweep, {}
    method_configs = {BASELINE: sweep.baseline(method_config), method_config.method: method_config}
    prompts = sweep.holdout_prompts + (sweep.search_prompts if sweep.search_prompts != sweep.holdout_prompts else [])
    for concurrency in (count for count in _CONCURRENCIES if count <= len(prompts)):
        workload = replace(runner.workload(prompts[: max(concurrency, _MIN_PROMPTS)]), load=LoadPattern(concurrency))
        plain, row = lone if lone and concurrency == 1 else _compare(runner, method_configs, workload, 1).rows
        if row.failed:
            break
        steps[concurrency] = (
            _with_prefill(plain, replace(row, method=method_config.method)) if concurrency == 1 else [plain, row]
        )
        if (row.speedup or 0) < MIN_USEFUL_SPEEDUP and concurrency > 1:
            break
    return steps


def _with_prefill(*rows: SummaryRow) -> list[SummaryRow]:
    """A lone request's speed leaves its prefill out, and a batch's cannot."""
    speeds = [row.tokens / sum(row.time_split.values()) for row in rows]
    return [
        replace(row, tokens_per_s=speed, speedup=speed / speeds[0], speedup_interval=None)
        for row, speed in zip(rows, speeds, strict=True)
    ]


def _compare(
    runner: TrialRunner, method_configs: dict[str, MethodConfig], workload: Workload, repeats: int
) -> Comparison:
    basis = runner.sweep.basis
    comparison = run_bench(
        runner.decoder_for(method_configs[BASELINE], basis),
        method_configs,
        workload,
        repeats=repeats,
        scorer=runner.scorer,
        tolerate_errors=True,
        max_score_loss=1,  # the sweep's own constraints judge that
        decoder_for=partial(runner.decoder_for, basis=basis) if basis == "predicted" else None,
    )
    # The worker that found out that a recording will not do for a method may have been another.
    retried = [row for row in comparison.rows if basis == "predicted" and row.failed]
    unserved = [row for row in retried if runner.replayer.disable_replay(method_configs[row.method])]
    return _compare(runner, method_configs, workload, repeats) if unserved else comparison


def sweep_notes(sweep: SweepConfig, final: HoldoutResult, steps: Mapping[int, list[SummaryRow]]) -> list[str]:
    where = f"Predicted for {sweep.profile.hardware}, from its profile," if sweep.profile else "Measured"
    sentences = [f"{where} with {sweep.load}."]
    if len(set(final.worker_devices.values())) > 1:
        sentences.append(_device_note(final.worker_devices))
    if steps:
        sentences.append(_concurrency_note(steps))
    if sweep.settings.engine == "vllm":
        sentences.append("The settings for vLLM are predicted from this engine. Check them with bench --endpoint.")
    return sentences


def tie_note(comparison: Comparison) -> list[str]:
    names = ", ".join(row.method for row in tied_with_winner(comparison))
    return [f"Within the noise of the winner: {names}. More prompts would tell them apart."] if names else []


def _device_note(workers: Mapping[str, str]) -> str:
    drafters = {device for worker, device in workers.items() if worker in ("draft", "writer")}
    scorers = {device for worker, device in workers.items() if worker.startswith("reward")}
    target = {device for worker, device in workers.items() if not worker.startswith(("draft", "writer", "reward"))}
    counts = {"drafter": len(drafters - target), "scorers": len(scorers - target - drafters)}
    others = "".join(f", and the {role} {count}" for role, count in counts.items() if count)
    return f"The target takes {len(target)} device(s){others}."


def _concurrency_note(steps: Mapping[int, list[SummaryRow]]) -> str:
    *_, (most, (_, last)) = steps.items()
    paying = [concurrency for concurrency, (_, row) in steps.items() if (row.speedup or 0) >= MIN_USEFUL_SPEEDUP]
    if not paying:
        return f"{last.method} did not pay even for one request at a time."
    if paying[-1] == most:
        return f"{last.method} still paid at a concurrency of {most} ({last.speedup:.2f}x), the highest that was tried."
    return (
        f"{last.method} stops paying above a concurrency of {paying[-1]}: "
        f"at {most} it has {last.speedup or 0:.2f} times the speed of plain decoding."
    )
