"""A worker's models, and the ways in which it can run a setup on them: for real, or as a replay."""

from dataclasses import replace
from functools import cached_property

from outrider.pipelines.decoder import Decoder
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
    def __init__(self, sweep: SweepConfig) -> None:
        self.sweep, self.scorer = sweep, AnswerScorer.from_name(sweep.settings.scorer)
        self._config = _on_this_machine(sweep.decoder) if sweep.profile else sweep.decoder
        self.decoder = Decoder(self._config.on_one_device() if sweep.profile else self._config)
        self.search_workload, self.holdout_workload = map(self.workload, (sweep.search_prompts, sweep.holdout_prompts))
        self._harness = sweep.settings.lm_eval and LmEvalHarness(sweep.settings.lm_eval)
        self._task_scores: dict[str, LmEvalScores] = {}
        method_configs = [] if sweep.profile else fixed_configs(sweep.space)
        workers = [
            (method_config, self.decoder.check(method_config.apply_to(self._config)))
            for method_config in method_configs
        ]
        users = (
            next((method_config for method_config, own in workers if worker in own), None)
            for worker in ("draft", "writer", "reward 1")
        )
        for method_config in [*filter(None, users)] or [
            replace(sweep.plain, devices=None) if sweep.profile else sweep.plain
        ]:
            self.decoder.start(
                **method_config.overrides
            )  # a model that cannot load fails the sweep, and not its trials
        if sweep.profile or any(self.basis(method_config) == "replayed" for method_config in method_configs):
            self.replayer  # noqa: B018 (recorded now, so that no trial is charged for it)

    def workload(self, prompts: list[Prompt]) -> Workload:
        workload = Workload.build(self.decoder, prompts, self.sweep.params, self.sweep.load, self.sweep.settings.raw)
        return replace(workload, include_prefill=self.sweep.is_guided, skipped_rows=self.sweep.skipped_rows)

    def basis(self, method_config: MethodConfig) -> TimingBasis:
        """Curves that were timed one model at a time do not tell how models on one machine slow each other."""
        if self.sweep.profile:
            return "predicted"
        alone = self._config.placement == "local" and self.sweep.settings.replay and not self.sweep.is_guided
        return (
            "replayed"
            if alone and self._is_recordable and is_replayable(method_config.apply_to(self._config))
            else "measured"
        )

    def decoder_for(self, method_config: MethodConfig, basis: TimingBasis) -> Decoder:
        return self.decoder if basis == "measured" else self.replayer.decoder_for(method_config)

    @cached_property
    def replayer(self) -> Replayer:
        jobs = [*self.search_workload.jobs, *(self.holdout_workload.jobs if self.sweep.profile else ())]
        recordings = record(self.decoder, jobs) if self._is_recordable else {}
        return Replayer(self._config, self.sweep.profile or measure_profile(self.decoder), recordings)

    def with_score_loss(
        self, row: SummaryRow, method_config: MethodConfig, floor: SummaryRow | None = None
    ) -> SummaryRow:
        """With the loss that is held against it. `floor` is plain's row on the sweep's canvas, if its own differs."""
        if self._harness:
            own, plains = self._task_score(method_config), (self.sweep.baseline(method_config), self.sweep.plain)
            loss = round(max(self._task_score(plain).score for plain in plains) - own.score, 9)
            row = replace(row, score=own.score, score_interval=own.interval, gain_interval=None, score_by_category={})
            return replace(row, score_loss=loss, loss_basis="lm-eval")
        if method_config.exactness != "lossy":  # it differs from plain only by chance or by rounding
            row = replace(row, score_loss=0.0)
        if floor and floor.score is not None and row.score is not None:
            loss = round(floor.score - row.score, 9)  # a canvas that spoils plain's score too does not hide the loss
            return replace(row, score_loss=loss, loss_basis="score") if loss > row.score_loss else row
        return row

    @property
    def _is_recordable(self) -> bool:
        asked = (params for _, params in (*self.search_workload.jobs, *self.holdout_workload.jobs))
        wants_more = any(params.logprobs is not None or params.prompt_logprobs is not None for params in asked)
        return not (self.decoder.checkpoint.denoiser_spec or self.decoder.head or wants_more)

    def _task_score(self, method_config: MethodConfig) -> LmEvalScores:
        assert self._harness
        method_config = method_config if method_config.exactness == "lossy" else self.sweep.baseline(method_config)
        if method_config.key not in self._task_scores:
            changes = replace(method_config, devices=None).overrides if self.sweep.profile else method_config.overrides
            self.decoder.start(**changes, max_batch=self._config.max_batch)
            self._task_scores[method_config.key] = self._harness.score(self.decoder)
        return self._task_scores[method_config.key]


def _on_this_machine(config: DecoderConfig) -> DecoderConfig:
    """A profile's machine may have devices that this one lacks."""
    return replace(config, device="auto", backend="auto", threads=None)
