"""Keeps every worker busy with a point, until the budget or the space is used up."""

import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import replace
from typing import Any

from outrider.actors.handle import RoleLost
from outrider.tuning.measure import Progress, Setup
from outrider.tuning.results import Trial
from outrider.tuning.sweep.file import Sweep
from outrider.tuning.sweep.pool import Seat, SeatLost
from outrider.tuning.sweep.search import Bars, Point, Search
from outrider.tuning.sweep.study import Attempt, Study
from outrider.tuning.sweep.worker import blank_trial

log = logging.getLogger(__name__)

_SIGNAL_CHECK_S = 0.2


class Dispatcher:
    def __init__(self, sweep: Sweep, search: Search, study: Study, seats: list[Seat], threads: Executor) -> None:
        self.idle = list(seats)
        self._sweep, self._search, self._study, self._threads = sweep, search, study, threads
        self._running: dict[Future[Attempt], tuple[Seat, Point]] = {}
        self._returned: list[Point] = []  # by seats that were lost
        self._origin = time.monotonic() - study.spent_s

    def run(self, stored: Callable[[Trial], None], progress: Progress) -> None:
        trials = self._study.trials
        progress(f"loading the models on {len(self.idle)} worker(s)", len(trials), self._sweep.trials)
        for loading in [self._threads.submit(seat.occupy) for seat in self.idle]:
            _wait_for_any([loading])
            loading.result()
        while True:
            while self.idle and (point := self._next()):
                doing = f"trial {len(trials) + len(self._running)}: {point.setup.method}"
                progress(doing, len(trials), self._sweep.trials)
                seat, bars = self.idle.pop(), self._search.bars(point.setup)
                self._running[self._threads.submit(self._attempt, seat, point.setup, bars)] = seat, point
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
        return begun < self._sweep.trials and not (late and begun)

    def _next(self) -> Point | None:
        return (self._returned.pop() if self._returned else self._search.ask()) if self._has_budget else None

    def _attempt(self, seat: Seat, setup: Setup, bars: Bars) -> Attempt:
        trial = blank_trial(setup, self._sweep)
        try:
            return seat.call("trial", setup, bars)
        except RoleLost as lost:
            error = f"{lost} It did so twice in this trial, which may need more memory than there is."
            return Attempt(replace(trial, error=error, seconds=time.time() - trial.started), {})

    def _store(self, done: Future[Attempt]) -> bool:
        seat, point = self._running.pop(done)
        try:
            attempt = done.result()
        except SeatLost as lost:
            if not self.idle and not self._running:
                raise
            log.warning("%s The sweep goes on without its device.", lost)
            self._returned.append(point)
            return False
        self._search.tell(self._study.add(point, attempt, time.monotonic() - self._origin))
        self.idle.append(seat)
        return True


def _wait_for_any(futures: Collection[Future[Any]]) -> set[Future[Any]]:
    """The futures that are done, once any is.

    A wait with no timeout would miss a signal that came just before it began, or that another thread received.
    """
    while not (done := wait(futures, _SIGNAL_CHECK_S, FIRST_COMPLETED).done):
        pass
    return done
