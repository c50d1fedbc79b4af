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

    def trial(self, setup: MethodConfig, bars: RungValues) -> TrialResult:
        trial, rungs = new_trial(setup, self._sweep), RungValues()
        try:
            try:
                trial = self._run(trial, setup, self._runner.basis(setup), bars, rungs)
            except NotRecorded:  # a method from outside may read more of the target than it declares
                self._runner.replayer.disable_replay(setup)
                trial = self._run(trial, setup, self._sweep.basis, bars, rungs)
        except Exception as error:  # one bad point, such as one that runs out of memory, does not end the sweep
            trial = replace(trial, error=measure.describe_error(error))
        return TrialResult(replace(trial, seconds=time.time() - trial.started), rungs)

    def final(self, setups: dict[str, MethodConfig]) -> holdout.HoldoutResult:
        return holdout.evaluate_on_holdout(self._runner, setups)

    def ladder(self, setup: MethodConfig, lone: list[summary.SummaryRow] | None) -> dict[int, list[summary.SummaryRow]]:
        return holdout.scan_concurrency(self._runner, setup, lone)

    def _run(self, trial: Trial, setup: MethodConfig, basis: TimingBasis, bars: RungValues, rungs: RungValues) -> Trial:
        lab, goal, plain = (
            self._runner,
            self._sweep.objectives,
            self._baseline_outputs(self._sweep.baseline(setup), basis),
        )

        def goes_on(results: measure.RunOutputs) -> bool:
            merits = rungs[len(results)] = goal.signed_values(self._row(results, plain).metrics)
            return any(own >= bar for own, bar in zip(merits, bars.get(len(results), merits), strict=True))

        results = plain if setup == self._sweep.baseline(setup) else self._outputs(setup, basis, self._rungs, goes_on)
        row, whole = self._row(results, plain), len(results) == len(plain)
        target = lab.decoder_for(setup, basis).model_info["target"]
        if whole:
            usual = self._sweep.plain
            floor = None if self._sweep.baseline(setup) == usual else self._baseline_outputs(usual, basis)
            row = lab.with_score_loss(row, setup, self._row(floor, floor) if floor else None)
        if missing := [name for name in goal.names if whole and name not in row.metrics]:
            raise OutriderError(f"The replies were too short to give a {missing[0]}.")
        machine = self._sweep.profile or target
        return replace(
            trial,
            state="COMPLETE" if whole else "PRUNED",
            figures=row.metrics,
            basis=basis,
            backend=machine.backend,
            hardware=machine.hardware,
            breaches=goal.violations(row.metrics) if whole else [],
        )

    def _baseline_outputs(self, setup: MethodConfig, basis: TimingBasis) -> measure.RunOutputs:
        if (setup.key, basis) not in self._baselines:
            self._baselines[setup.key, basis] = self._outputs(setup, basis)
        return self._baselines[setup.key, basis]

    def _outputs(self, setup: MethodConfig, basis: TimingBasis, *pruning: Any) -> measure.RunOutputs:
        run = partial(measure.run_workload, self._runner.decoder_for(setup, basis), setup)
        if basis == "measured" and setup.method not in self._warmed_up:
            warm_up(run, self._runner.search_workload)
            self._warmed_up.add(setup.method)
        results = run(self._runner.search_workload, *pruning)
        if failure := next((own for own in results if isinstance(own, OutriderError)), None):
            raise failure
        return results

    def _row(self, results: measure.RunOutputs, plain: measure.RunOutputs) -> summary.SummaryRow:
        return summary.summarize_method("trial", [results], [plain[: len(results)]], (), self._evaluator)


def new_trial(setup: MethodConfig, sweep: SweepConfig) -> Trial:
    """It has failed until it is known to have done better."""
    devices = setup.devices or sweep.decoder.devices
    return Trial(-1, "FAIL", setup.method, setup.options, devices, {}, sweep.basis, time.time(), 0.0)
