"""The pool of workers that run a sweep's trials, one for each free device, and the loop that keeps them busy."""

import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import replace
from typing import Any

from outrider.actors.handle import Handle, WorkerDiedError
from outrider.actors.placement import DeviceSpec, Placement
from outrider.actors.supervisor import Supervisor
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

_SIGNAL_CHECK_S = 0.2


class DeviceUnusableError(OutriderError):
    """No worker can start on a device. The trial that was meant for the device is not at fault."""


class SupervisedWorker:
    """A `SweepWorker` that is replaced when it dies."""

    def __init__(self, placement: Placement, name: str, sweep: SweepConfig) -> None:
        self._supervisor = Supervisor(
            placement, name, SweepWorker, sweep, device=name, on_start=lambda worker: worker.call("ready").result()
        )

    def start(self) -> Handle:
        """Returns the worker once its models are loaded."""
        try:
            return self._supervisor.retry(self._supervisor.start, attempts=2)
        except WorkerDiedError as error:
            raise DeviceUnusableError(str(error)) from None

    def call(self, method: str, *args: Any) -> Any:
        """A worker may have been killed from outside, so a call that it dies in is repeated once on a new worker."""
        return self._supervisor.retry(lambda: self.start().call(method, *args).result(), attempts=2)

    def close(self) -> None:
        self._supervisor.close()


def reserve_workers(placement: Placement, sweep: SweepConfig, max_workers: int) -> list[SupervisedWorker]:
    undecided = sweep.decoder.device == "auto" and sweep.decoder.backend != "c" and not sweep.profile
    if undecided and any(placement.free_gpus()):
        sweep = replace(sweep, decoder=replace(sweep.decoder, device="cuda"))  # "auto" depends on the node
    devices = {f"sweep's worker {n}": device for n, device in enumerate(_devices(placement, sweep)[:max_workers], 1)}
    placement.reserve(devices)
    return [SupervisedWorker(placement, name, sweep) for name in devices]


def _devices(placement: Placement, sweep: SweepConfig) -> list[DeviceSpec]:
    config, requested, gpus = sweep.decoder, sweep.settings.workers, int(sum(placement.free_gpus()))
    if sweep.profile:  # nothing is timed, and every worker would have to record the models for itself
        return [DeviceSpec(gpus=min(gpus, 1))] * (requested or 1)
    if config.placement == "ray":  # each trial reserves its own devices; on CPUs, all the free cores
        counts = device_choices(sweep.space) or [config.devices]
        whole_gpus = config.device == "cuda" and all(isinstance(count, int) for count in counts)
        return [DeviceSpec()] * (requested or max(1, gpus // max(counts)) if whole_gpus else 1)
    if config.device == "cuda":
        return [DeviceSpec(gpus=1)] * (requested or max(1, gpus))
    cores, threads = placement.free_cpus(), config.threads
    if threads and (fitting := sum(int(free // threads) for free in cores)):
        return [DeviceSpec(cpus=threads, threads=threads)] * (requested or fitting)
    # Without a thread count a model uses all of a machine. Only nodes of one size give comparable times.
    nodes = [DeviceSpec(cpus=free) for free in cores if free == max(cores)] if max(cores) else [DeviceSpec(cpus=1)]
    return nodes[:requested]


class TrialDispatcher:
    """Gives each idle worker a trial, and stores the results, until the budget or the search space is used up."""

    def __init__(
        self, sampler: TrialSampler, study: SweepStudy, workers: list[SupervisedWorker], threads: Executor
    ) -> None:
        self.idle = list(workers)
        self._sweep, self._sampler, self._study, self._threads = study.sweep, sampler, study, threads
        self._running: dict[Future[TrialResult], tuple[SupervisedWorker, Suggestion]] = {}
        self._requeued: list[Suggestion] = []  # trials whose device was lost
        self._origin = time.monotonic() - study.spent_s

    def run(self, on_trial: Callable[[Trial], None], progress: ProgressCallback) -> None:
        trials = self._study.trials
        progress(f"loading the models on {len(self.idle)} worker(s)", len(trials), self._sweep.num_trials)
        for loading in [self._threads.submit(worker.start) for worker in self.idle]:
            _wait_for_any([loading])
            loading.result()
        while True:
            while self.idle and self._has_budget and (suggestion := self._next()):
                description = f"trial {len(trials) + len(self._running)}: {suggestion.config.method}"
                progress(description, len(trials), self._sweep.num_trials)
                worker, thresholds = self.idle.pop(), self._sampler.prune_thresholds(suggestion.config)
                future = self._threads.submit(self._run_trial, worker, suggestion.config, thresholds)
                self._running[future] = worker, suggestion
            if not self._running:
                break
            for done in _wait_for_any(self._running):
                if self._store(done):
                    on_trial(trials[-1])
        if self._has_budget:
            log.info("The space has only %d points, and all have been tried.", len(trials))
        if len(machines := sorted({f"{trial.backend} on {trial.hardware}" for trial in trials if trial.hardware})) > 1:
            log.warning("The trials ran on different machines, so their speeds may mislead: %s.", "; ".join(machines))

    @property
    def _has_budget(self) -> bool:
        started, minutes = len(self._study.trials) + len(self._running), self._sweep.settings.minutes
        late = minutes is not None and time.monotonic() - self._origin > 60 * minutes
        return started < self._sweep.num_trials and not (late and started)

    def _next(self) -> Suggestion | None:
        return self._requeued.pop() if self._requeued else self._sampler.ask()

    def _run_trial(self, worker: SupervisedWorker, config: MethodConfig, thresholds: RungValues) -> TrialResult:
        trial = new_trial(config, self._sweep)
        try:
            return worker.call("run_trial", config, thresholds)
        except WorkerDiedError as error:
            problem = f"{error} A worker died twice in this trial, which may need more memory than there is."
            return TrialResult(replace(trial, error=problem, seconds=time.time() - trial.started), {})

    def _store(self, done: Future[TrialResult]) -> bool:
        worker, suggestion = self._running.pop(done)
        try:
            result = done.result()
        except DeviceUnusableError as error:
            if not self.idle and not self._running:
                raise
            log.warning("%s The sweep goes on without its device.", error)
            self._requeued.append(suggestion)
            return False
        self._sampler.tell(self._study.add(suggestion, result, time.monotonic() - self._origin))
        self.idle.append(worker)
        return True


def _wait_for_any(futures: Collection[Future[Any]]) -> set[Future[Any]]:
    """Waits until any of the futures is done, and returns those that are.

    A wait with no timeout would miss a signal that came just before it began, or that another thread received.
    """
    while not (done := wait(futures, _SIGNAL_CHECK_S, FIRST_COMPLETED).done):
        pass
    return done
