"""Schedule, run, commit: the one loop that drives every method, with continuous batching."""

import logging
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from outrider.actors.handle import Future, WorkerDiedError
from outrider.pipelines.engine.actions import (
    Action,
    AllocateSlots,
    BatchedMethod,
    Call,
    CommitTokens,
    DecodeLoop,
    EmitCanvas,
    LoopCoroutine,
    SchedulePrefill,
    Wait,
)
from outrider.pipelines.engine.outputs import Piece, SchedulerStats, Stats
from outrider.pipelines.engine.request import ModelLimits, Request, validate_request
from outrider.pipelines.engine.scheduler import PrefillBudget
from outrider.pipelines.engine.sequence import Sequence
from outrider.platform.core.clock import Clock
from outrider.platform.core.errors import InputError, OutriderError, as_request_error
from outrider.platform.kv_cache.allocator import KVCacheFull, KVSlotAllocator, SequenceKV
from outrider.platform.kv_cache.isolation import ANONYMOUS_NAMESPACE, block_hashes, is_anonymous

if TYPE_CHECKING:
    from outrider.platform.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ADMITTED_TOKENS = 1 << 16  # of the prompts that one step looks up in the prefix cache


class _Queued(NamedTuple):
    """A request that has no sequence yet, since each sample's sequence holds its own copy of the prompt."""

    request: Request
    due: float


@dataclass(eq=False)
class _Batch:
    """Calls that went to a role together."""

    future: Future[list[Any]]
    size: int
    results: list[Any] | None = None

    def result(self, call: Call, index: int) -> Any:
        try:
            self.results = self.results or self.future.result()
        except Exception as error:
            if self.size == 1 or isinstance(error, WorkerDiedError):
                raise
            # Calls can be repeated, so each is tried alone and only the one at fault fails.
            return call.callee.handle.call(call.callee.method, [call.payload]).result()[0]
        return self.results[index]


@dataclass(eq=False)
class _Task:
    sequence: Sequence
    steps: LoopCoroutine[None]
    awaited: Call | None = None
    since: float = 0.0  # that it has waited
    unsent: list[Call] = field(default_factory=list)
    sent: dict[Call, tuple[_Batch, int]] = field(default_factory=dict)


class EngineCore:
    def __init__(
        self,
        room: ModelLimits,
        tokenizer: "Tokenizer",
        schedule: DecodeLoop,
        max_batch: int,
        chunk: int,
        clock: Clock,
        max_step_s: float | None = None,
    ) -> None:
        """`chunk` is the most prompt tokens in a pass. With `max_step_s`, chunks shrink to keep a step that short."""
        self.table, self._room = (
            KVSlotAllocator(room.num_kv_slots),
            room._replace(max_model_len=min(room.max_model_len, room.num_kv_slots)),
        )
        self._tokenizer, self._schedule = tokenizer, schedule
        self._max_batch, self._budget, self._clock = max_batch, PrefillBudget(chunk, max_step_s), clock
        self._chunked = 0  # prompt tokens in the calls that the next step sends
        self._waiting: OrderedDict[int, Sequence | _Queued] = OrderedDict()
        self._running: dict[int, _Task] = {}  # oldest first
        self._pieces: list[Piece] = []

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running or self._pieces)

    @property
    def scheduler_stats(self) -> SchedulerStats:
        table = self.table
        return SchedulerStats(len(self._running), len(self._waiting), table.num_slots - table.num_free, table.num_slots)

    def submit(self, *requests: Request) -> None:
        """They are admitted in this order, so any delays must rise."""
        valid: list[Request] = []
        for request in requests:
            try:
                if not (valid and _are_samples_of_one_job(valid[-1], request)):
                    validate_request(request.prompt, request.params, self._room.vocab_size, self._room.max_model_len)
            except InputError as error:
                self._pieces.append(Piece(request.id, sample=request.sample, error=error))
            else:
                valid.append(request)
        now = self._clock.now()
        self._waiting |= {request.id: _Queued(request, now + request.delay) for request in valid}

    def cancel(self, id: int) -> None:
        self._waiting.pop(id, None)
        if id in self._running:
            self._stop(self._running[id])

    def close(self) -> None:
        for id in list(self._running):
            self.cancel(id)

    def set_decode_loop(self, schedule: DecodeLoop) -> None:
        """The running requests go on from their committed tokens, under another schedule."""
        for task in reversed(list(self._running.values())):
            self._requeue(task)
        self._schedule = schedule

    def stats(self) -> dict[int, Stats]:
        return {id: task.sequence.stats for id, task in self._running.items()}

    def step(self) -> list[Piece]:
        """If a role is lost, that is raised, and the engine must be rescheduled or replaced."""
        self._admit()
        started, prefilled, self._chunked = self._clock.now(), self._chunked, 0
        for phase in self._schedule.phases:
            for role in phase:
                self._send(role)
            for task in list(self._running.values()):
                if task.awaited and task.awaited.callee in phase:
                    self._advance(task)
        self._budget.record(prefilled, self._clock.now() - started)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _admit(self) -> None:
        """Starts requests in order, while the batch, the cache and about one chunk of prompt work have room."""
        admitted = 0
        while self._waiting and len(self._running) < self._max_batch and admitted < _ADMITTED_TOKENS:
            id, sequence = next(iter(self._waiting.items()))
            if isinstance(sequence, _Queued):
                sequence = self._waiting[id] = self._new_sequence(sequence)
            if (early := sequence.due - self._clock.now()) > 0:
                if self._running or self._pieces:
                    return
                self._clock.sleep(early)
            behind = [task.sequence for task in self._running.values() if _backlog(task.sequence)]
            backlogs = list(map(_backlog, behind))
            needed = sum(backlogs) + max(len(sequence.tokens), sequence.min_slots_to_resume) + len(self._running)
            fits = needed <= self.table.num_free or not self._running
            if not fits or not self._budget.has_room(len(sequence.tokens), backlogs):
                return
            if any(other.tokens == sequence.tokens for other in behind):
                return  # a twin's prompt will soon be in the prefix cache
            del self._waiting[id]
            admitted += len(sequence.tokens)
            sequence.admit(self._clock.now())
            schedule = self._schedule if sequence.request.params.speculate else self._schedule.without_speculation
            self._running[id] = task = _Task(sequence, schedule(sequence))
            self._advance(task)

    def _new_sequence(self, queued: _Queued) -> Sequence:
        request = queued.request
        sequence = Sequence(request, self.table, self._tokenizer, self._room)
        sequence.due = queued.due
        if is_anonymous(request.params.cache_salt):
            sequence.cache = SequenceKV(self.table, ANONYMOUS_NAMESPACE, block_hashes(request.prompt, self._tokenizer))
        return sequence

    def _send(self, role: BatchedMethod) -> None:
        calls = [(task, call) for task in self._running.values() for call in task.unsent if call.callee is role]
        if calls:
            batch = _Batch(role.handle.call(role.method, [call.payload for _, call in calls]), len(calls))
            for index, (task, call) in enumerate(calls):
                task.unsent.remove(call)
                if call.awaited:
                    task.sent[call] = (batch, index)

    def _advance(self, task: _Task) -> None:
        """Runs a coroutine until it waits for a call that has yet to be sent, or is stopped."""
        request, answer = task.sequence.request, None
        try:
            while request.id in self._running:
                if task.awaited:
                    if task.awaited not in task.sent:
                        return
                    batch, index = task.sent.pop(task.awaited)
                    answer = batch.result(task.awaited, index)
                    task.sequence.record_wait(self._clock.now() - task.since, task.awaited.callee.is_drafter)
                    task.awaited = None
                answer = self._perform(task, task.steps.send(answer))
        except WorkerDiedError:
            raise
        except Exception as error:  # it ends this request, and no other
            log.debug("Request %d failed", request.id, exc_info=True)
            self._pieces.append(Piece(request.id, sample=request.sample, error=as_request_error(error)))
            self.cancel(request.id)

    def _perform(self, task: _Task, action: Action) -> Any:
        match action:
            case Call():
                task.unsent.append(action)
            case Wait(call):
                task.awaited, task.since = call, self._clock.now()
            case AllocateSlots(count):
                return self._reserve(task, count)
            case SchedulePrefill(remaining):
                prefilling = sum(_backlog(other.sequence) > 0 for other in self._running.values())
                self._chunked += (size := min(remaining, self._budget.chunk_size(len(self._running), prefilling)))
                return size
            case EmitCanvas(canvas):
                request = task.sequence.request
                self._pieces.append(Piece(request.id, sample=request.sample, canvas=canvas))
            case CommitTokens():
                self._pieces.append(piece := task.sequence.commit(action, self._clock.now()))
                task.sequence.spare_slots = self.table.num_free // len(self._running)
                task.sequence.needs_short_steps = self._budget.limits_steps(len(self._running))
                if piece.is_last:
                    self._stop(task)
        return None

    def _reserve(self, task: _Task, count: int) -> Any:
        while True:
            try:
                slots = task.sequence.cache.allocate(count)
                task.sequence.peak_slots = max(task.sequence.peak_slots, task.sequence.cache.num_held)
                return slots
            except KVCacheFull:
                if len(self._running) == 1:
                    raise OutriderError(f"The cache has no room for {count} more tokens. Raise cache_tokens.") from None
            youngest = next(reversed(self._running.values()))
            youngest.sequence.stats.preemptions += 1
            youngest.sequence.min_slots_to_resume = youngest.sequence.cache.num_held + count * (youngest is task)
            self._requeue(youngest)
            if youngest is task:
                return None

    def _requeue(self, task: _Task) -> None:
        self._stop(task)
        self._waiting[task.sequence.request.id] = task.sequence
        self._waiting.move_to_end(task.sequence.request.id, last=False)

    def _stop(self, task: _Task) -> None:
        """Replies to its calls in flight are dropped with it."""
        del self._running[task.sequence.request.id]
        task.steps.close()
        task.sequence.release()


def _are_samples_of_one_job(first: Request, second: Request) -> bool:
    return first.prompt is second.prompt and first.params.logit_bias == second.params.logit_bias


def _backlog(sequence: Sequence) -> int:
    """Tokens that it must still prefill."""
    return len(sequence.tokens) - 1 - len(sequence.cache) if sequence.prefills else 0
