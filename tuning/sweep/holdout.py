"""The end of a sweep: measures the best trials, called finalists, on holdout prompts that the search never saw.

The best method is then measured at rising concurrency, to find where it stops being faster than the baseline.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import OutriderError
from outrider.tuning.bench.comparison import Comparison, tied_with_winner
from outrider.tuning.bench.measure import device_bytes
from outrider.tuning.bench.run import run_bench
from outrider.tuning.bench.summary import SummaryRow
from outrider.tuning.bench.workload import LoadPattern, Workload
from outrider.tuning.cost import ROLES
from outrider.tuning.method_config import BASELINE, MethodConfig
from outrider.tuning.results.schema import Trial
from outrider.tuning.sweep.config import SweepConfig
from outrider.tuning.sweep.runner import TrialRunner

_TOP_METHODS = 3
_MIN_USEFUL_SPEEDUP = 1.02
_CONCURRENCIES, _MIN_PROMPTS = (1, 2, 4, 8, 16, 32, 64), 4


def select_top_trials(trials: Sequence[Trial], sweep: SweepConfig) -> dict[str, MethodConfig]:
    """Returns the finalists: the baseline, the best trial of each of the best methods, and a few more.

    All finalists have the canvas options of the best trial.
    """

    def config_of(trial: Trial) -> MethodConfig:
        return MethodConfig(trial.method, trial.options, None if sweep.plain.devices is None else trial.devices)

    if not (ranked := sweep.objectives.ranked(trials)):
        raise OutriderError(f"Every trial failed. The first: {trials[0].error}")
    ranked = [trial for trial in ranked if trial.feasible] or ranked[:1]  # if none is feasible, show the nearest
    baseline = sweep.baseline(config_of(ranked[0])) if ranked[0].feasible else sweep.plain
    ranked = [trial for trial in ranked if trial.method != BASELINE and sweep.baseline(config_of(trial)) == baseline]
    by_method: dict[str, list[Trial]] = {}
    for trial in ranked:
        by_method.setdefault(trial.method, []).append(trial)

    chosen: dict[str, Trial] = {}
    for method, (best, *others) in list(by_method.items())[:_TOP_METHODS]:
        chosen[method] = best
        # A lossy method's best trial tends to be just within the allowed loss, and may exceed it on new prompts.
        safer = [trial for trial in others if _closeness_to_plain(trial) > _closeness_to_plain(best)]
        if safer and config_of(best).exactness == "lossy":
            chosen[f"{method} (safer)"] = safer[0]
        elif others and best is ranked[0]:
            chosen[f"{method} (second)"] = others[0]
    for index, name in enumerate(sweep.objectives.names[1:] if ranked else (), 1):  # the ends of the Pareto front
        end = max(ranked, key=lambda trial: sweep.objectives.signed_values(trial.figures)[index])
        if end not in chosen.values():
            chosen[f"{end.method} (best {name})"] = end
    return {BASELINE: baseline} | {name: config_of(trial) for name, trial in chosen.items()}


def _closeness_to_plain(trial: Trial) -> tuple[float, float]:
    return -trial.figures.get("score_loss", 0), trial.figures.get("agreement", 0)


class HoldoutResult(NamedTuple):
    """The finalists' comparison, and the winner as a decoder config."""

    comparison: Comparison
    best: DecoderConfig | None  # None if nothing meets the constraints
    worker_devices: list[tuple[str, str]]  # the role and the device of each of the winner's workers


def evaluate_on_holdout(runner: TrialRunner, configs: dict[str, MethodConfig]) -> HoldoutResult:
    sweep = runner.sweep
    comparison = _compare(runner, configs, runner.holdout_workload, sweep.settings.repeats)
    default_baseline = None
    if configs[BASELINE] != sweep.plain:
        [default_baseline] = _compare(runner, {BASELINE: sweep.plain}, runner.holdout_workload, 1).rows
    rows = [
        row if row.failed else runner.with_score_loss(row, configs[row.method], default_baseline)
        for row in comparison.rows
    ]
    violations = {row.method: ", and ".join(sweep.objectives.violations(row.metrics)) for row in rows}
    conditions = dict(comparison.conditions)
    conditions["max_score_loss"] = sweep.objectives.constraints.get("score_loss")
    if sweep.profile:
        machine = {"hardware": sweep.profile.hardware, "backend": sweep.profile.backend}
        conditions["models"] = {role: model | machine for role, model in conditions["models"].items()}
    if tasks := sweep.settings.lm_eval:
        conditions |= {"lm_eval": vars(tasks), "scorers": {}}
    comparison = replace(
        comparison,
        rows=rows,
        conditions=conditions,
        faults={name: text for name, text in violations.items() if text} | comparison.faults,
        objective=sweep.objectives.names[0],
        tie_breakers=sweep.objectives.names[1:],
    )
    if (name := comparison.winner.method) in comparison.faults:
        return HoldoutResult(comparison, None, [])
    decoder, best = runner.decoder_for(configs[name], sweep.basis), configs[name].apply_to(sweep.decoder)
    decoder.start(**configs[name].overrides)
    if limit := sweep.objectives.constraints.get("memory_gb"):  # the KV cache would otherwise take its default share
        fitting = min(int(limit * 1e9 - weights) // max(1, slot_bytes) for weights, slot_bytes in device_bytes(decoder))
        best = replace(best, cache_tokens=min(fitting, decoder.model_info["target"].cache_tokens))
    return HoldoutResult(comparison, best, [(spec.role, spec.device) for spec in decoder.placement_plan.values()])


def scan_concurrency(
    runner: TrialRunner, config: MethodConfig, serial_rows: list[SummaryRow] | None
) -> dict[int, list[SummaryRow]]:
    """Measures the baseline and the config at doubling concurrency, until the speed-up or the prompts run out.

    `serial_rows` are their rows at a concurrency of 1, if those were already measured.
    """
    sweep, by_concurrency = runner.sweep, {}
    configs = {BASELINE: sweep.baseline(config), config.method: config}
    prompts = sweep.holdout_prompts + (sweep.search_prompts if sweep.search_prompts != sweep.holdout_prompts else [])
    for concurrency in (count for count in _CONCURRENCIES if count <= len(prompts)):
        workload = replace(runner.workload(prompts[: max(concurrency, _MIN_PROMPTS)]), load=LoadPattern(concurrency))
        plain, row = serial_rows if serial_rows and concurrency == 1 else _compare(runner, configs, workload, 1).rows
        if row.failed:
            break
        rows = [plain, replace(row, method=config.method)]
        by_concurrency[concurrency] = _with_prefill(*rows) if concurrency == 1 else rows
        if (row.speedup or 0) < _MIN_USEFUL_SPEEDUP and concurrency > 1:
            break
    return by_concurrency


def _with_prefill(*rows: SummaryRow) -> list[SummaryRow]:
    """Recomputes serial speeds with the prefill included, so that they are comparable with batched speeds."""
    speeds = [row.tokens / sum(row.time_split.values()) for row in rows]
    return [
        replace(row, tokens_per_s=speed, speedup=speed / speeds[0], speedup_interval=None)
        for row, speed in zip(rows, speeds, strict=True)
    ]


def _compare(runner: TrialRunner, configs: dict[str, MethodConfig], workload: Workload, repeats: int) -> Comparison:
    basis = runner.sweep.basis
    comparison = run_bench(
        runner.decoder_for(configs[BASELINE], basis),
        configs,
        workload,
        repeats=repeats,
        scorer=runner.scorer,
        tolerate_errors=True,
        max_score_loss=1,  # the sweep's constraints limit the loss
        decoder_for=partial(runner.decoder_for, basis=basis) if basis == "predicted" else None,
    )
    # A method may fail because it needs more than was recorded, which only another worker may have found so far.
    failed = [row for row in comparison.rows if basis == "predicted" and row.failed]
    disabled = [row for row in failed if runner.replayer.disable_replay(configs[row.method])]
    return _compare(runner, configs, workload, repeats) if disabled else comparison


def sweep_notes(sweep: SweepConfig, final: HoldoutResult, by_concurrency: Mapping[int, list[SummaryRow]]) -> list[str]:
    """Sentences about the winner, for the report and for the top of best.yaml."""
    where = f"Predicted for {sweep.profile.hardware}, from its profile," if sweep.profile else "Measured"
    sentences = [f"{where} with {sweep.load}."]
    if len({device for _, device in final.worker_devices}) > 1:
        sentences.append(_device_note(final.worker_devices))
    if by_concurrency:
        sentences.append(_concurrency_note(by_concurrency))
    if sweep.settings.engine == "vllm":
        sentences.append("The settings for vLLM are predicted from this engine. Check them with bench --endpoint.")
    return sentences


def tie_note(comparison: Comparison) -> list[str]:
    names = ", ".join(row.method for row in tied_with_winner(comparison))
    return [f"Within the noise of the winner: {names}. More prompts would tell them apart."] if names else []


def _device_note(workers: Sequence[tuple[str, str]]) -> str:
    target, drafters, scorers = ({device for role, device in workers if role == each} for each in ROLES)
    counts = {"drafter": len(drafters - target), "scorers": len(scorers - target - drafters)}
    others = "".join(f", and the {role} {count}" for role, count in counts.items() if count)
    return f"The target takes {len(target)} device(s){others}."


def _concurrency_note(by_concurrency: Mapping[int, list[SummaryRow]]) -> str:
    *_, (highest, (_, last)) = by_concurrency.items()
    faster = [level for level, (_, row) in by_concurrency.items() if (row.speedup or 0) >= _MIN_USEFUL_SPEEDUP]
    if not faster:
        return f"{last.method} gave no useful speed-up, even for one request at a time."
    if faster[-1] == highest:
        return f"{last.method} was still faster at a concurrency of {highest} ({last.speedup:.2f}x), the highest tried."
    return (
        f"{last.method} gives no useful speed-up above a concurrency of {faster[-1]}: "
        f"at {highest} it has {last.speedup or 0:.2f} times the speed of plain decoding."
    )
