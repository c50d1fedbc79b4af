"""One engine on a thread of its own, as a backend for the coroutines of one event loop."""

import asyncio
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.outputs import Piece, SchedulerStats
from outrider.platform.core.errors import InputError, first_line
from outrider.platform.sampling.grammar import compile_grammar
from outrider.serve.backend import OverloadedError, StreamUpdate, UnavailableError

log = logging.getLogger(__name__)

_INSPECT_EVERY_S = 1.0  # while there is no work


@dataclass(eq=False)
class _Stream:
    """Its pieces pile up here while it does not read, so it holds up no one. Its `max_tokens` bound the pile."""

    loop: asyncio.AbstractEventLoop
    unfinished: int  # samples
    unread: StreamUpdate = field(default_factory=list)
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    requests: dict[int, int] = field(default_factory=dict)  # their jobs' indices. Only the engine's thread uses it
    has_begun: bool = False  # and this


class AsyncEngine:
    def __init__(self, decoder: Decoder, max_queue: int, name: str = "engine", interval_s: float = 0) -> None:
        """Loads the decoder, and owns it from then on. `max_queue` samples may wait beyond a full batch.

        Between a reply's first piece and its last, rounds are passed on together once `interval_s` has gone by.
        """
        self.failure: str | None = None  # why it has stopped for good
        self._decoder, self._client, self._name = decoder, decoder.engine_client(), name
        self._room, self._taken = decoder.config.max_batch + max_queue, 0
        self._callers: set[_Stream] = set()
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._inbox: deque[Piece] = deque()
        self._owners: dict[int, _Stream] = {}  # by request
        self._held: dict[_Stream, StreamUpdate] = defaultdict(list)
        self._interval_s, self._due = interval_s, 0.0
        self._thread = threading.Thread(target=self._run, name="outrider-engine", daemon=True)
        self._thread.start()

    async def stream(self, jobs: Sequence[Job]) -> AsyncGenerator[StreamUpdate, None]:
        caller = self._admit(sum(params.n for _, params in jobs))
        try:
            for grammar in {params.grammar for _, params in jobs} - {None}:  # or the engine would stop to compile it
                await asyncio.to_thread(compile_grammar, self._decoder.config.model_source, grammar)
            self._commands.put(partial(self._submit, caller, jobs))
            yield []
            while caller.unread or caller.unfinished:
                if caller.unread:
                    update, caller.unread = caller.unread, []
                    yield update
                elif self.failure:
                    raise UnavailableError(self.failure)
                else:
                    caller.woken.clear()
                    await caller.woken.wait()
        finally:
            self._callers.remove(caller)
            if caller.unfinished:
                self._taken -= caller.unfinished
                self._commands.put(partial(self._cancel, caller))

    @property
    def stats(self) -> SchedulerStats | None:
        """As of the last round, while it works."""
        return None if self.failure else self._client.scheduler_stats

    async def scheduler_stats(self) -> dict[str, SchedulerStats]:
        return {self._name: load} if (load := self.stats) else {}

    def close(self) -> None:
        """Replies in flight fail."""
        self._commands.put(partial(self._fail, "The server is shutting down."))
        self._thread.join()

    def _admit(self, samples: int) -> _Stream:
        if self.failure:
            raise UnavailableError(self.failure)
        if self._taken and self._taken + samples > self._room:  # one that is larger than the room is taken alone
            raise OverloadedError(
                f"The server has {self._taken} sequences in hand, and takes {self._room}. Try again soon."
            )
        self._taken += samples
        self._callers.add(caller := _Stream(asyncio.get_running_loop(), samples))
        return caller

    def _receive(self, updates: dict[_Stream, StreamUpdate]) -> None:
        for caller, update in updates.items():
            if caller in self._callers:
                ended = sum(piece.is_last for _, piece in update)
                caller.unread += update
                caller.unfinished -= ended
                self._taken -= ended
                caller.woken.set()

    # The rest runs on the engine's thread.

    def _run(self) -> None:
        try:
            while not self.failure:
                self._step()
        except BaseException as error:
            log.exception("The engine has stopped")
            self._fail(f"The engine has stopped: {first_line(error)}")
        finally:
            self._decoder.close()

    def _step(self) -> None:
        try:
            if not self._owners:
                self._commands.get(timeout=_INSPECT_EVERY_S)()
        except Empty:
            self._client.check_health()
        else:
            for _ in range(self._commands.qsize()):
                self._commands.get()()
            self._client.run_engine(self._inbox)
        self._dispatch()
        if not self._client.is_open:
            self._fail("The engine has stopped: one of its actors was lost, and could not be replaced.")

    def _submit(self, caller: _Stream, jobs: Sequence[Job]) -> None:
        caller.requests = self._client.submit(jobs, self._inbox)
        self._owners |= dict.fromkeys(caller.requests, caller)

    def _cancel(self, caller: _Stream) -> None:
        self._client.abort([id for id in caller.requests if self._owners.pop(id, None)])

    def _dispatch(self) -> None:
        """Wakes the event loop at most once for the whole round."""
        while self._inbox:
            piece = self._inbox.popleft()
            if caller := self._owners.pop(piece.request, None) if piece.is_last else self._owners.get(piece.request):
                self._held[caller].append((caller.requests[piece.request], piece))
                if piece.is_last or not caller.has_begun:
                    caller.has_begun, self._due = bool(piece.text) or caller.has_begun, 0
        if self._held and (now := time.monotonic()) >= self._due:
            updates, self._held, self._due = self._held, defaultdict(list), now + self._interval_s
            _call(next(iter(updates)).loop, self._receive, updates)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        for caller in list(self._callers):
            _call(caller.loop, caller.woken.set)


def warm_up_grammars(decoder: Decoder) -> None:
    """The first grammar builds a table of the vocabulary, and holds the GIL for long enough to stall the streams."""
    with suppress(InputError):  # this model cannot follow a grammar
        compile_grammar(decoder.config.model_source, 'start: "a"')


def _call(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: object) -> None:
    with suppress(RuntimeError):  # the loop has closed, and nobody is listening
        loop.call_soon_threadsafe(function, *args)
