"""A worker's models, and the ways in which it can run a setup on them: for real, or as a replay."""

from dataclasses import replace
from functools import cached_property

from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.platform.prompts import Prompt
from outrider.tuning.evaluation import Harness, Scores
from outrider.tuning.measure import Setup
from outrider.tuning.profile import measure_profile
from outrider.tuning.replay import Replay, reads_only_tokens
from outrider.tuning.results import Basis
from outrider.tuning.scoring import Scoring
from outrider.tuning.stand_ins import record
from outrider.tuning.summary import Row
from outrider.tuning.sweep.file import Sweep
from outrider.tuning.sweep.space import fixed_setups
from outrider.tuning.workload import Workload


class Lab:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.scoring = sweep, Scoring.named(sweep.settings.scorer)
        self._config = _on_this_machine(sweep.decoder) if sweep.profile else sweep.decoder
        self.decoder = Decoder(self._config.on_one_device() if sweep.profile else self._config)
        self.search, self.final = map(self.workload, (sweep.search_prompts, sweep.final_prompts))
        self._harness = sweep.settings.lm_eval and Harness(sweep.settings.lm_eval)
        self._task_scores: dict[str, Scores] = {}
        setups = [] if sweep.profile else fixed_setups(sweep.space)
        hosts = [(setup, self.decoder.check(setup.of(self._config))) for setup in setups]
        users = (next((setup for setup, own in hosts if host in own), None) for host in ("draft", "writer", "reward 1"))
        for setup in [*filter(None, users)] or [replace(sweep.plain, devices=None) if sweep.profile else sweep.plain]:
            self.decoder.start(**setup.changes)  # a model that cannot load fails the sweep, and not its trials
        if sweep.profile or any(self.basis(setup) == "replayed" for setup in setups):
            self.replay  # noqa: B018 (recorded now, so that no trial is charged for it)

    def workload(self, prompts: list[Prompt]) -> Workload:
        work = Workload.of(self.decoder, prompts, self.sweep.params, self.sweep.load, self.sweep.settings.raw)
        return replace(work, whole=self.sweep.is_guided, skipped_rows=self.sweep.skipped_rows)

    def basis(self, setup: Setup) -> Basis:
        """Curves that were timed one model at a time do not tell how models on one machine slow each other."""
        if self.sweep.profile:
            return "predicted"
        alone = self._config.placement == "local" and self.sweep.settings.replay and not self.sweep.is_guided
        return "replayed" if alone and self._is_recordable and reads_only_tokens(setup.of(self._config)) else "measured"

    def decoder_for(self, setup: Setup, basis: Basis) -> Decoder:
        return self.decoder if basis == "measured" else self.replay.decoder_for(setup)

    @cached_property
    def replay(self) -> Replay:
        jobs = [*self.search.jobs, *(self.final.jobs if self.sweep.profile else ())]
        recordings = record(self.decoder, jobs) if self._is_recordable else {}
        return Replay(self._config, self.sweep.profile or measure_profile(self.decoder), recordings)

    def judged(self, row: Row, setup: Setup, floor: Row | None = None) -> Row:
        """With the loss that is held against it. `floor` is plain's row on the sweep's canvas, if its own differs."""
        if self._harness:
            own, plains = self._task_score(setup), (self.sweep.baseline(setup), self.sweep.plain)
            loss = round(max(self._task_score(plain).score for plain in plains) - own.score, 9)
            row = replace(row, score=own.score, score_interval=own.interval, gain_interval=None, score_by_category={})
            return replace(row, score_loss=loss, loss_basis="lm-eval")
        if setup.exactness != "lossy":  # it differs from plain only by chance or by rounding
            row = replace(row, score_loss=0.0)
        if floor and floor.score is not None and row.score is not None:
            loss = round(floor.score - row.score, 9)  # a canvas that spoils plain's score too does not hide the loss
            return replace(row, score_loss=loss, loss_basis="score") if loss > row.score_loss else row
        return row

    @property
    def _is_recordable(self) -> bool:
        asked = (params for _, params in (*self.search.jobs, *self.final.jobs))
        wants_more = any(params.logprobs is not None or params.prompt_logprobs is not None for params in asked)
        return not (self.decoder.checkpoint.denoising or self.decoder.head or wants_more)

    def _task_score(self, setup: Setup) -> Scores:
        assert self._harness
        setup = setup if setup.exactness == "lossy" else self.sweep.baseline(setup)
        if setup.key not in self._task_scores:
            changes = replace(setup, devices=None).changes if self.sweep.profile else setup.changes
            self.decoder.start(**changes, max_batch=self._config.max_batch)
            self._task_scores[setup.key] = self._harness.score(self.decoder)
        return self._task_scores[setup.key]


def _on_this_machine(config: DecoderConfig) -> DecoderConfig:
    """A profile's machine may have devices that this one lacks."""
    return replace(config, device="auto", backend="auto", threads=None)
