"""A sweep's workers: one for each device that the cluster has free, and a new one for any that dies.

Keeps every worker busy with a point, until the budget or the space is used up.
"""

import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import replace
from typing import Any

from outrider.actors.handle import Handle, WorkerDiedError
from outrider.actors.placement import DeviceSpec, Placement
from outrider.platform.core.errors import OutriderError
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.progress import ProgressCallback
from outrider.tuning.results.schema import Trial
from outrider.tuning.sweep.config import SweepConfig
from outrider.tuning.sweep.sampler import RungValues, Suggestion, TrialSampler
from outrider.tuning.sweep.space import device_choices
from outrider.tuning.sweep.study import SweepStudy, TrialResult
from outrider.tuning.sweep.worker import SweepWorker, new_trial

log = logging.getLogger(__name__)


class DeviceUnusableError(OutriderError):
    """No worker starts on the device, which is no trial's fault."""


class SweepWorkerSlot:
    def __init__(self, placement: Placement, name: str, sweep: SweepConfig) -> None:
        self._placement, self._name, self._sweep = placement, name, sweep
        self._worker: Handle | None = None
        self.closing = False  # by a sweep that is ending, so that its worker's end is no fault

    def call(self, method: str, *args: Any) -> Any:
        """A worker that dies may just have been killed, so the call is given to a new one, once."""
        self.start()
        try:
            return self._call(method, *args)
        except WorkerDiedError as lost:
            if self.closing:
                raise
            log.warning("%s Starting another.", lost)
        self.start()
        return self._call(method, *args)

    def start(self) -> None:
        """Returns once a worker has its models loaded."""
        for tries_left in () if self._worker else (1, 0):
            self._worker = self._placement.start_worker(self._name, SweepWorker, self._sweep, device=self._name)
            try:
                return self._call("ready")
            except WorkerDiedError as lost:
                if not tries_left:
                    raise DeviceUnusableError(str(lost)) from None
        return None

    def stop(self) -> None:
        if worker := self._worker:
            self._worker = None
            self._placement.stop_worker(worker)

    def _call(self, method: str, *args: Any) -> Any:
        assert self._worker
        try:
            return self._worker.call(method, *args).result()
        except WorkerDiedError:
            self.stop()
            raise


def reserve_workers(placement: Placement, sweep: SweepConfig, most: int) -> list[SweepWorkerSlot]:
    undecided = sweep.decoder.device == "auto" and sweep.decoder.backend != "c" and not sweep.profile
    if undecided and any(placement.free_gpus()):
        sweep = replace(sweep, decoder=replace(sweep.decoder, device="cuda"))  # a worker's own node may have none
    devices = {f"sweep's worker {n}": device for n, device in enumerate(_devices(placement, sweep)[:most], 1)}
    placement.reserve(devices)
    return [SweepWorkerSlot(placement, name, sweep) for name in devices]


def _devices(placement: Placement, sweep: SweepConfig) -> list[DeviceSpec]:
    config, asked, gpus = sweep.decoder, sweep.settings.workers, int(sum(placement.free_gpus()))
    if sweep.profile:  # nothing is timed, and every worker would have to record the models for itself
        return [DeviceSpec(gpus=min(gpus, 1))] * (asked or 1)
    if config.placement == "ray":  # each trial's roles reserve their own. On CPUs they divide all the free cores
        counts = device_choices(sweep.space) or [config.devices]
        whole = config.device == "cuda" and all(isinstance(count, int) for count in counts)
        return [DeviceSpec()] * (asked or max(1, gpus // max(counts)) if whole else 1)
    if config.device == "cuda":
        return [DeviceSpec(gpus=1)] * (asked or max(1, gpus))
    cores, threads = placement.free_cpus(), config.threads
    if threads and (fitting := sum(int(free // threads) for free in cores)):
        return [DeviceSpec(cpus=threads, threads=threads)] * (asked or fitting)
    # Without a thread count a model uses all of a machine. Only nodes of one size give comparable times.
    return ([DeviceSpec(cpus=free) for free in cores if free == max(cores)] if max(cores) else [DeviceSpec(cpus=1)])[
        :asked
    ]


_SIGNAL_CHECK_S = 0.2


class TrialDispatcher:
    def __init__(
        self,
        sweep: SweepConfig,
        search: TrialSampler,
        study: SweepStudy,
        seats: list[SweepWorkerSlot],
        threads: Executor,
    ) -> None:
        self.idle = list(seats)
        self._sweep, self._sampler, self._study, self._threads = sweep, search, study, threads
        self._running: dict[Future[TrialResult], tuple[SweepWorkerSlot, Suggestion]] = {}
        self._requeued: list[Suggestion] = []  # by seats that were lost
        self._origin = time.monotonic() - study.spent_s

    def run(self, stored: Callable[[Trial], None], progress: ProgressCallback) -> None:
        trials = self._study.trials
        progress(f"loading the models on {len(self.idle)} worker(s)", len(trials), self._sweep.num_trials)
        for loading in [self._threads.submit(seat.start) for seat in self.idle]:
            _wait_for_any([loading])
            loading.result()
        while True:
            while self.idle and (point := self._next()):
                doing = f"trial {len(trials) + len(self._running)}: {point.config.method}"
                progress(doing, len(trials), self._sweep.num_trials)
                seat, bars = self.idle.pop(), self._sampler.prune_thresholds(point.config)
                self._running[self._threads.submit(self._run_trial, seat, point.config, bars)] = seat, point
            if not self._running:
                break
            for done in _wait_for_any(self._running):
                if self._store(done):
                    stored(trials[-1])
        if self._has_budget:
            log.info("The space has only %d points, and all have been tried.", len(trials))
        if len(machines := sorted({f"{own.backend} on {own.hardware}" for own in trials if own.hardware})) > 1:
            log.warning("The trials ran on unlike machines, so their speeds may mislead: %s.", "; ".join(machines))

    @property
    def _has_budget(self) -> bool:
        begun, minutes = len(self._study.trials) + len(self._running), self._sweep.settings.minutes
        late = minutes is not None and time.monotonic() - self._origin > 60 * minutes
        return begun < self._sweep.num_trials and not (late and begun)

    def _next(self) -> Suggestion | None:
        return (self._requeued.pop() if self._requeued else self._sampler.ask()) if self._has_budget else None

    def _run_trial(self, seat: SweepWorkerSlot, method_config: MethodConfig, bars: RungValues) -> TrialResult:
        trial = new_trial(method_config, self._sweep)
        try:
            return seat.call("trial", method_config, bars)
        except WorkerDiedError as lost:
            error = f"{lost} It did so twice in this trial, which may need more memory than there is."
            return TrialResult(replace(trial, error=error, seconds=time.time() - trial.started), {})

    def _store(self, done: Future[TrialResult]) -> bool:
        seat, point = self._running.pop(done)
        try:
            attempt = done.result()
        except DeviceUnusableError as lost:
            if not self.idle and not self._running:
                raise
            log.warning("%s The sweep goes on without its device.", lost)
            self._requeued.append(point)
            return False
        self._sampler.tell(self._study.add(point, attempt, time.monotonic() - self._origin))
        self.idle.append(seat)
        return True


def _wait_for_any(futures: Collection[Future[Any]]) -> set[Future[Any]]:
    """The futures that are done, once any is.

    A wait with no timeout would miss a signal that came just before it began, or that another thread received.
    """
    while not (done := wait(futures, _SIGNAL_CHECK_S, FIRST_COMPLETED).done):
        pass
    return done
