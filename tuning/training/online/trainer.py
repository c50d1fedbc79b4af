"""Schedules the updates of a served draft model in the engine's idle time, and installs those that gain."""

import logging
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import first_line
from outrider.tuning.training.online.buffer import ReplayBuffer, ServedRequest
from outrider.tuning.training.online.folder import AdaptationFolder, AdaptationState
from outrider.tuning.training.online.process import PausableProcess
from outrider.tuning.training.online.replay import is_gain
from outrider.tuning.training.online.update import Update, UpdateResult

log = logging.getLogger(__name__)

MIN_TRAINING, MIN_HELD_OUT = 32, 8  # the requests that an update needs
_MIN_LEARNING_RATE = 1e-5
_IDLE_S = 0.05  # without a request, before training goes on. The last reply reaches its client meanwhile
_RETRY_S = 60.0  # after an error of the folder


class OnlineTrainer:
    """Keeps the replay buffer, and runs each update in a process that is paused whenever a request is in flight."""

    def __init__(self, config: DecoderConfig, folder: AdaptationFolder, install: Callable[[Path], None]) -> None:
        """`install` loads a folder of weights for the engine. It is called on this trainer's thread."""
        self._config, self._folder, self._install = config, folder, install
        self._buffer = ReplayBuffer()
        for request in folder.read_requests():
            self._buffer.add(request)
        self._changed = threading.Condition()  # guards the buffer and the fields below
        self._process: PausableProcess[UpdateResult] | None = None
        self._num_in_flight = self._num_arrivals = 0
        self._num_awaited = 0  # new training requests, before an update that failed is tried again
        self._is_saved = self._closed = False
        self._thread = threading.Thread(target=self._run, name="outrider-adapt", daemon=True)
        self._thread.start()

    @property
    def state(self) -> AdaptationState:
        return self._folder.state

    @property
    def num_buffered(self) -> int:
        return len(self._buffer.training) + len(self._buffer.held_out)

    @property
    def is_updating(self) -> bool:
        return self._process is not None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The block is one request's time in flight."""
        with self._changed:
            self._num_in_flight += 1
            self._num_arrivals += 1
            if self._process and self._num_in_flight == 1:
                self._process.pause()
        try:
            yield
        finally:
            with self._changed:
                self._num_in_flight -= 1
                if not self._num_in_flight:
                    self._changed.notify()

    def record(self, request: ServedRequest) -> None:
        with self._changed:
            if self._buffer.add(request):
                self._is_saved = False
                self._num_awaited -= not request.is_held_out

    def close(self) -> None:
        """Drops an update in progress, which the next run repeats from the stored requests."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        with closing(self._folder):
            while not self._closed:
                try:
                    if self._wait_until_idle() and (update := self._next_update()):
                        self._run_update(update)
                except OSError as error:
                    log.warning("adapt cannot write to %s, and will try again: %s", self._folder.path, error)
                    with self._changed:
                        self._changed.wait_for(lambda: self._closed, _RETRY_S)
            with suppress(OSError):
                self._save_requests()

    def _wait_until_idle(self) -> bool:
        """Waits for `_IDLE_S` without a request, and then stores the buffer. Returns False once closed."""
        with self._changed:
            while True:
                self._changed.wait_for(lambda: self._closed or not self._num_in_flight)
                arrivals = self._num_arrivals
                if self._changed.wait_for(lambda: self._closed, _IDLE_S):
                    return False
                if self._num_arrivals == arrivals:
                    break
        self._save_requests()
        return True

    def _save_requests(self) -> None:
        with self._changed:
            if self._is_saved:
                return
            requests, self._is_saved = self._buffer.training | self._buffer.held_out, True
        try:
            self._folder.save_requests(requests)
        except OSError:
            self._is_saved = False
            raise

    def _next_update(self) -> Update | None:
        """Waits for the next request to end, and returns None, if the buffer does not have enough for an update."""
        with self._changed:
            training, held_out = list(self._buffer.training.values()), list(self._buffer.held_out.values())
            if len(training) < MIN_TRAINING or len(held_out) < MIN_HELD_OUT or self._num_awaited > 0:
                if self._is_saved and not self._closed:
                    self._changed.wait()
                return None
            self._num_awaited = max(MIN_TRAINING, len(training) // 2)
        state, path = self.state, self._folder.weights_path
        served, start = (
            path(version) if version else None for version in (state.weights_version, state.latest_version)
        )
        return Update(
            self._config, served, start, path(state.latest_version + 1), training, held_out, state.learning_rate
        )

    def _run_update(self, update: Update) -> None:
        try:
            with closing(PausableProcess(update, self._folder.path)) as process:
                if not self._run_while_idle(process):
                    return
                state = self._judge(update, process.result())
                if state.accepted_updates > self.state.accepted_updates:
                    self._install(update.out)
        except Exception as error:  # whatever has failed, the engine goes on with the weights that it has
            log.warning("An update of the draft model has failed: %s", first_line(error))
            shutil.rmtree(update.out, ignore_errors=True)  # first, since the disk may be full
            state = replace(self.state, failed_updates=self.state.failed_updates + 1)
        else:
            with self._changed:
                self._buffer.discard(update.training)
                self._num_awaited, self._is_saved = 0, False
        try:
            self._folder.save_state(state)
        finally:
            self._process = None

    def _run_while_idle(self, process: PausableProcess[UpdateResult]) -> bool:
        """Returns at an idle moment after the process has ended, or with False once this trainer is closed."""
        with self._changed:
            self._process = process
            if self._num_in_flight:
                process.pause()
        while self._wait_until_idle():
            with self._changed:
                if process.has_ended:
                    return True
                if not self._num_in_flight:
                    process.resume()
        return False

    def _judge(self, update: Update, result: UpdateResult) -> AdaptationState:
        """The state after an update. Weights with no clear gain or loss are trained further, so small gains add up."""
        tokens = sum(len(request.tokens) - request.prompt_length for request in update.held_out)
        original, served, candidate = (tokens / sum(passes) for passes in result)
        state, is_accepted = self.state, is_gain(result.served, result.candidate)
        log.info(
            "%s new draft weights, trained on %d requests: %.3f tokens a pass against %.3f, on %d held-out requests.",
            *("Accepted" if is_accepted else "Rejected", len(update.training), candidate, served, len(update.held_out)),
        )
        version = state.latest_version + 1
        state = replace(
            state,
            candidate_version=0,
            original_tokens_per_pass=original,
            served_tokens_per_pass=candidate if is_accepted else served,
            candidate_tokens_per_pass=candidate,
        )
        if is_accepted:
            return replace(state, weights_version=version, accepted_updates=state.accepted_updates + 1)
        state = replace(state, rejected_updates=state.rejected_updates + 1)
        if is_gain(result.candidate, result.served):
            return replace(state, learning_rate=max(_MIN_LEARNING_RATE, state.learning_rate / 2))
        return replace(state, candidate_version=version)
