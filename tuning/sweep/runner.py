"""The decoders, workloads and scorers that a sweep worker uses for its trials."""

from dataclasses import replace
from functools import cached_property

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.workers.spec import DRAFT, WRITER
from outrider.platform.config import DecoderConfig
from outrider.platform.prompts import Prompt
from outrider.tuning.bench.summary import SummaryRow
from outrider.tuning.bench.workload import Workload
from outrider.tuning.evaluation import LmEvalHarness, LmEvalScores
from outrider.tuning.evaluation.scoring import AnswerScorer
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.replay.profile import measure_profile
from outrider.tuning.replay.recording import record
from outrider.tuning.replay.simulation import Replayer, is_replayable
from outrider.tuning.results.schema import TimingBasis
from outrider.tuning.sweep.config import SweepConfig
from outrider.tuning.sweep.space import fixed_configs


class TrialRunner:
    """Holds a sweep worker's loaded models, and chooses whether each method config is measured or replayed."""

    def __init__(self, sweep: SweepConfig) -> None:
        self.sweep, self.scorer = sweep, AnswerScorer.from_name(sweep.settings.scorer)
        self._config = _on_this_machine(sweep.decoder) if sweep.profile else sweep.decoder
        self.decoder = Decoder(self._config.on_one_device() if sweep.profile else self._config)
        self.search_workload, self.holdout_workload = map(self.workload, (sweep.search_prompts, sweep.holdout_prompts))
        self._harness = sweep.settings.lm_eval and LmEvalHarness(sweep.settings.lm_eval)
        self._task_scores: dict[str, LmEvalScores] = {}
        configs = [] if sweep.profile else fixed_configs(sweep.space)
        plans = [(config, self.decoder.check(config.apply_to(self._config))) for config in configs]
        # For each model besides the target, the first config that loads it.
        users = (next((c for c, plan in plans if name in plan), None) for name in (DRAFT, WRITER, "reward 1"))
        for config in [*filter(None, users)] or [replace(sweep.plain, devices=None) if sweep.profile else sweep.plain]:
            self.decoder.start(**config.overrides)  # so a model that cannot load fails the sweep, not each trial
        if sweep.profile or any(self.basis(config) == "replayed" for config in configs):
            self.replayer  # noqa: B018 (records now, so that the recording is not part of a trial's time)

    def workload(self, prompts: list[Prompt]) -> Workload:
        workload = Workload.build(self.decoder, prompts, self.sweep.params, self.sweep.load, self.sweep.settings.raw)
        return replace(workload, include_prefill=self.sweep.is_guided, skipped_rows=self.sweep.skipped_rows)

    def basis(self, config: MethodConfig) -> TimingBasis:
        """Only local placement is replayed, since cost tables do not show how concurrent workers slow each other."""
        if self.sweep.profile:
            return "predicted"
        allowed = self._config.placement == "local" and self.sweep.settings.replay and not self.sweep.is_guided
        replayed = allowed and self._is_recordable and is_replayable(config.apply_to(self._config))
        return "replayed" if replayed else "measured"

    def decoder_for(self, config: MethodConfig, basis: TimingBasis) -> Decoder:
        return self.decoder if basis == "measured" else self.replayer.decoder_for(config)

    @cached_property
    def replayer(self) -> Replayer:
        jobs = [*self.search_workload.jobs, *(self.holdout_workload.jobs if self.sweep.profile else ())]
        recordings = record(self.decoder, jobs) if self._is_recordable else {}
        return Replayer(self._config, self.sweep.profile or measure_profile(self.decoder), recordings)

    def with_score_loss(
        self, row: SummaryRow, config: MethodConfig, default_baseline: SummaryRow | None = None
    ) -> SummaryRow:
        """Returns the row with `score_loss` set.

        `default_baseline` is the baseline's row with the sweep's default canvas options, if the config has other ones.
        """
        if self._harness:
            scores, baselines = self._task_score(config), (self.sweep.baseline(config), self.sweep.plain)
            loss = round(max(self._task_score(baseline).score for baseline in baselines) - scores.score, 9)
            row = replace(row, score=scores.score, score_interval=scores.interval, gain_interval=None)
            return replace(row, score_by_category={}, score_loss=loss, loss_basis="lm-eval")
        if config.exactness != "lossy":  # any difference from the baseline is sampling noise or rounding
            row = replace(row, score_loss=0.0)
        if default_baseline and default_baseline.score is not None and row.score is not None:
            # Canvas options that lower the baseline's score too must not hide the loss.
            loss = round(default_baseline.score - row.score, 9)
            return replace(row, score_loss=loss, loss_basis="score") if loss > row.score_loss else row
        return row

    @property
    def _is_recordable(self) -> bool:
        all_params = (params for _, params in (*self.search_workload.jobs, *self.holdout_workload.jobs))
        needs_logprobs = any(params.logprobs is not None or params.prompt_logprobs is not None for params in all_params)
        return not (self.decoder.checkpoint.denoiser_spec or self.decoder.head or needs_logprobs)

    def _task_score(self, config: MethodConfig) -> LmEvalScores:
        assert self._harness
        config = config if config.exactness == "lossy" else self.sweep.baseline(config)
        if config.key not in self._task_scores:
            changes = replace(config, devices=None).overrides if self.sweep.profile else config.overrides
            self.decoder.start(**changes, max_batch=self._config.max_batch)
            self._task_scores[config.key] = self._harness.score(self.decoder)
        return self._task_scores[config.key]


def _on_this_machine(config: DecoderConfig) -> DecoderConfig:
    """Resets the hardware settings, since a profile's machine may have devices that this machine lacks."""
    return replace(config, device="auto", backend="auto", threads=None)
