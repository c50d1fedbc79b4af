"""The role that runs a sweep's trials. It keeps the models loaded, and has its device to itself while it times."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from outrider.platform.backends.simulated.replay import NotRecorded
from outrider.platform.core.errors import OutriderError
from outrider.tuning.bench import measure, summary
from outrider.tuning.bench.measure import warm_up
from outrider.tuning.bench.quality import QualityEvaluator
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.results.schema import TimingBasis, Trial
from outrider.tuning.sweep import holdout
from outrider.tuning.sweep.config import SweepConfig
from outrider.tuning.sweep.runner import TrialRunner
from outrider.tuning.sweep.sampler import RungValues
from outrider.tuning.sweep.study import TrialResult

_MIN_RUNG_PROMPTS = 4  # prompts


class SweepWorker:
    def __init__(self, sweep: SweepConfig) -> None:
        self._sweep, self._runner = sweep, TrialRunner(sweep)
        self._evaluator = QualityEvaluator(
            sweep.search_prompts, self._runner.scorer, self._runner.decoder.tokenizer.decode
        )
        self._baselines: dict[tuple[str, TimingBasis], measure.RunOutputs] = {}
        self._warmed_up: set[str] = set()
        count, least = len(sweep.search_prompts), max(_MIN_RUNG_PROMPTS, 2 * (sweep.load.concurrency or 1))
        self._rungs = [rung for rung in (count // 8, count // 4, count // 2) if rung >= least]

    def ready(self) -> None:
        """Returns once the models are loaded."""

    def trial(self, method_config: MethodConfig, bars: RungValues) -> TrialResult:
        trial, rungs = new_trial(method_config, self._sweep), RungValues()
        try:
            try:
                trial = self._run(trial, method_config, self._runner.basis(method_config), bars, rungs)
            except NotRecorded:  # a method from outside may read more of the target than it declares
                self._runner.replayer.disable_replay(method_config)
                trial = self._run(trial, method_config, self._sweep.basis, bars, rungs)
        except Exception as error:  # one bad point, such as one that runs out of memory, does not end the sweep
            trial = replace(trial, error=measure.describe_error(error))
        return TrialResult(replace(trial, seconds=time.time() - trial.started), rungs)

    def final(self, method_configs: dict[str, MethodConfig]) -> holdout.HoldoutResult:
        return holdout.evaluate_on_holdout(self._runner, method_configs)

    def ladder(
        self, method_config: MethodConfig, lone: list[summary.SummaryRow] | None
    ) -> dict[int, list[summary.SummaryRow]]:
        return holdout.scan_concurrency(self._runner, method_config, lone)

    def _run(
        self, trial: Trial, method_config: MethodConfig, basis: TimingBasis, bars: RungValues, rungs: RungValues
    ) -> Trial:
        runner, objectives, plain = (
            self._runner,
            self._sweep.objectives,
            self._baseline_outputs(self._sweep.baseline(method_config), basis),
        )

        def goes_on(results: measure.RunOutputs) -> bool:
            merits = rungs[len(results)] = objectives.signed_values(self._row(results, plain).metrics)
            return any(own >= bar for own, bar in zip(merits, bars.get(len(results), merits), strict=True))

        results = (
            plain
            if method_config == self._sweep.baseline(method_config)
            else self._outputs(method_config, basis, self._rungs, goes_on)
        )
        row, whole = self._row(results, plain), len(results) == len(plain)
        target = runner.decoder_for(method_config, basis).model_info["target"]
        if whole:
            usual = self._sweep.plain
            floor = None if self._sweep.baseline(method_config) == usual else self._baseline_outputs(usual, basis)
            row = runner.with_score_loss(row, method_config, self._row(floor, floor) if floor else None)
        if missing := [name for name in objectives.names if whole and name not in row.metrics]:
            raise OutriderError(f"The replies were too short to give a {missing[0]}.")
        machine = self._sweep.profile or target
        return replace(
            trial,
            state="COMPLETE" if whole else "PRUNED",
            figures=row.metrics,
            basis=basis,
            backend=machine.backend,
            hardware=machine.hardware,
            breaches=objectives.violations(row.metrics) if whole else [],
        )

    def _baseline_outputs(self, method_config: MethodConfig, basis: TimingBasis) -> measure.RunOutputs:
        if (method_config.key, basis) not in self._baselines:
            self._baselines[method_config.key, basis] = self._outputs(method_config, basis)
        return self._baselines[method_config.key, basis]

    def _outputs(self, method_config: MethodConfig, basis: TimingBasis, *pruning: Any) -> measure.RunOutputs:
        run = partial(measure.run_workload, self._runner.decoder_for(method_config, basis), method_config)
        if basis == "measured" and method_config.method not in self._warmed_up:
            warm_up(run, self._runner.search_workload)
            self._warmed_up.add(method_config.method)
        results = run(self._runner.search_workload, *pruning)
        if failure := next((own for own in results if isinstance(own, OutriderError)), None):
            raise failure
        return results

    def _row(self, results: measure.RunOutputs, plain: measure.RunOutputs) -> summary.SummaryRow:
        return summary.summarize_method("trial", [results], [plain[: len(results)]], (), self._evaluator)


def new_trial(method_config: MethodConfig, sweep: SweepConfig) -> Trial:
    """It has failed until it is known to have done better."""
    devices = method_config.devices or sweep.decoder.devices
    return Trial(-1, "FAIL", method_config.method, method_config.options, devices, {}, sweep.basis, time.time(), 0.0)
