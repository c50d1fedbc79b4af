"""The worker that runs a sweep's trials."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from outrider.platform.backends.simulated.replay import NotRecorded
from outrider.platform.core.errors import OutriderError
from outrider.tuning.bench import measure
from outrider.tuning.bench.measure import RunOutputs, warm_up
from outrider.tuning.bench.quality import QualityEvaluator
from outrider.tuning.bench.summary import SummaryRow, summarize_method
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.results.schema import TimingBasis, Trial
from outrider.tuning.sweep import holdout
from outrider.tuning.sweep.config import SweepConfig
from outrider.tuning.sweep.runner import TrialRunner
from outrider.tuning.sweep.sampler import RungValues
from outrider.tuning.sweep.study import TrialResult

_MIN_RUNG_PROMPTS = 4  # the fewest prompts on which a trial may be pruned


class SweepWorker:
    """Runs trials one at a time. It keeps the models loaded, and has its device to itself."""

    def __init__(self, sweep: SweepConfig) -> None:
        self._sweep, self._runner = sweep, TrialRunner(sweep)
        decode = self._runner.decoder.tokenizer.decode
        self._evaluator = QualityEvaluator(sweep.search_prompts, self._runner.scorer, decode)
        self._baselines: dict[tuple[str, TimingBasis], RunOutputs] = {}
        self._warmed_up: set[str] = set()
        count, minimum = len(sweep.search_prompts), max(_MIN_RUNG_PROMPTS, 2 * (sweep.load.concurrency or 1))
        self._rungs = [rung for rung in (count // 8, count // 4, count // 2) if rung >= minimum]

    def ready(self) -> None:
        """Returns once the models are loaded."""

    def run_trial(self, config: MethodConfig, thresholds: RungValues) -> TrialResult:
        trial, rungs = new_trial(config, self._sweep), RungValues()
        try:
            try:
                trial = self._run(trial, config, self._runner.basis(config), thresholds, rungs)
            except NotRecorded:  # a plug-in may read more of the target than it declares
                self._runner.replayer.disable_replay(config)
                trial = self._run(trial, config, self._sweep.basis, thresholds, rungs)
        except Exception as error:  # one bad point, such as one that runs out of memory, does not end the sweep
            trial = replace(trial, error=measure.describe_error(error))
        return TrialResult(replace(trial, seconds=time.time() - trial.started), rungs)

    def evaluate_on_holdout(self, configs: dict[str, MethodConfig]) -> holdout.HoldoutResult:
        return holdout.evaluate_on_holdout(self._runner, configs)

    def scan_concurrency(
        self, config: MethodConfig, serial_rows: list[SummaryRow] | None
    ) -> dict[int, list[SummaryRow]]:
        return holdout.scan_concurrency(self._runner, config, serial_rows)

    def _run(
        self, trial: Trial, config: MethodConfig, basis: TimingBasis, thresholds: RungValues, rungs: RungValues
    ) -> Trial:
        runner, objectives, baseline_config = self._runner, self._sweep.objectives, self._sweep.baseline(config)
        baseline = self._baseline_outputs(baseline_config, basis)

        def should_continue(outputs: RunOutputs) -> bool:
            values = rungs[len(outputs)] = objectives.signed_values(self._row(outputs, baseline).metrics)
            limits = thresholds.get(len(outputs), values)
            return any(value >= limit for value, limit in zip(values, limits, strict=True))

        outputs = baseline if config == baseline_config else self._outputs(config, basis, self._rungs, should_continue)
        row, complete = self._row(outputs, baseline), len(outputs) == len(baseline)
        target = runner.decoder_for(config, basis).model_info["target"]
        if complete:
            plain = self._sweep.plain
            default = None if baseline_config == plain else self._baseline_outputs(plain, basis)
            row = runner.with_score_loss(row, config, self._row(default, default) if default else None)
        if missing := [name for name in objectives.names if complete and name not in row.metrics]:
            raise OutriderError(f"The replies were too short to give a {missing[0]}.")
        machine = self._sweep.profile or target
        return replace(
            trial,
            state="COMPLETE" if complete else "PRUNED",
            figures=row.metrics,
            basis=basis,
            backend=machine.backend,
            hardware=machine.hardware,
            breaches=objectives.violations(row.metrics) if complete else [],
        )

    def _baseline_outputs(self, config: MethodConfig, basis: TimingBasis) -> RunOutputs:
        if (config.key, basis) not in self._baselines:
            self._baselines[config.key, basis] = self._outputs(config, basis)
        return self._baselines[config.key, basis]

    def _outputs(self, config: MethodConfig, basis: TimingBasis, *pruning: Any) -> RunOutputs:
        run = partial(measure.run_workload, self._runner.decoder_for(config, basis), config)
        if basis == "measured" and config.method not in self._warmed_up:
            warm_up(run, self._runner.search_workload)
            self._warmed_up.add(config.method)
        outputs = run(self._runner.search_workload, *pruning)
        if failure := next((output for output in outputs if isinstance(output, OutriderError)), None):
            raise failure
        return outputs

    def _row(self, outputs: RunOutputs, baseline: RunOutputs) -> SummaryRow:
        return summarize_method("trial", [outputs], [baseline[: len(outputs)]], (), self._evaluator)


def new_trial(config: MethodConfig, sweep: SweepConfig) -> Trial:
    """A trial record for the config. Its state is FAIL until the trial has run."""
    devices = config.devices or sweep.decoder.devices
    return Trial(-1, "FAIL", config.method, config.options, devices, {}, sweep.basis, time.time(), 0.0)
