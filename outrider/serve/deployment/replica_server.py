"""A replica's end of the channel: its runner, offered to gateways.

A gateway sends jobs under a number of its choosing, and None under the same number to cancel them. Any other None
only asks for a report. Every message back is a `ReplicaMessage`.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

from outrider.actors.rpc.async_connection import AsyncConnection, AsyncListener
from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.outputs import Piece, SchedulerStats
from outrider.platform.core.errors import OutriderError, first_line
from outrider.serve.async_engine import AsyncEngine
from outrider.serve.backend import StreamUpdate, UnavailableError

log = logging.getLogger(__name__)

_BEAT_S = 0.5  # under the shortest actor_timeout_s

StreamEvent = StreamUpdate | OutriderError | None  # None ends a stream


class ReplicaMessage(NamedTuple):
    load: SchedulerStats | None  # None once the engine has stopped
    news: list[tuple[int, StreamEvent]]


class ReplicaServer:
    def __init__(self, runner: AsyncEngine, host: str) -> None:
        self.engine, self.streams = runner, set[asyncio.Task[None]]()
        self.callers: set[_GatewayConnection] = set()
        self._listener = AsyncListener(host, lambda: _GatewayConnection(self))
        self.endpoint = self._listener.endpoint

    async def close(self) -> None:
        """Replies in flight finish first, with any that a gateway sends before it hears of the stop."""
        self._listener.close()
        while self.streams:
            await asyncio.wait(self.streams)
        for caller in list(self.callers):
            caller.close()
        await asyncio.to_thread(self.engine.close)


class _GatewayConnection(AsyncConnection):
    def __init__(self, station: ReplicaServer) -> None:
        super().__init__()
        self._station = station
        self._streams: dict[int, asyncio.Task[None]] = {}
        self._news: list[tuple[int, StreamEvent]] = []
        self._due: asyncio.Handle | None = None
        self._is_urgent = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._station.callers.add(self)
        self._report()

    def connection_lost(self, error: Exception | None) -> None:
        self._station.callers.discard(self)
        for task in self._streams.values():
            task.cancel()

    def receive(self, number: int, jobs: Sequence[Job] | None) -> None:
        if jobs is not None:
            task = self._streams[number] = asyncio.create_task(self._relay(number, jobs))
            self._station.streams.add(task)
            task.add_done_callback(self._station.streams.discard)
            task.add_done_callback(lambda _: self._streams.pop(number))
        elif number in self._streams:
            self._streams[number].cancel()
        else:
            self._report()

    def close(self) -> None:
        self._report()
        self._transport.close()

    async def _relay(self, number: int, jobs: Sequence[Job]) -> None:
        scored: set[int] = set()
        try:
            async with aclosing(self._station.engine.stream(jobs)) as updates:
                async for update in updates:
                    self._post(number, [(job, _score_once(job, piece, scored)) for job, piece in update])
            self._post(number, None)
        except OutriderError as error:
            self._post(number, error)
        except Exception as error:  # the gateway would otherwise wait for ever
            log.exception("A request has failed")
            self._post(number, UnavailableError(f"The engine failed: {first_line(error)}"))

    def _post(self, number: int, news: StreamEvent) -> None:
        """All the streams of a round go in one message."""
        self._news.append((number, news))
        if not self._is_urgent:
            self._is_urgent = True
            self._report_in(0)

    def _report_in(self, seconds: float) -> None:
        if self._due:
            self._due.cancel()
        loop = asyncio.get_running_loop()
        self._due = loop.call_later(seconds, self._report) if seconds else loop.call_soon(self._report)

    def _report(self) -> None:
        news, self._news, self._is_urgent = self._news, [], False
        if not self._transport.is_closing():
            self.send(0, ReplicaMessage(self._station.engine.stats, news))
            self._report_in(_BEAT_S)


def _score_once(job: int, piece: Piece, scored: set[int]) -> Piece:
    """Keeps a prompt's log-probabilities only in the first piece that has them, and adds its job to `scored`."""
    if piece.output and piece.output.prompt_logprobs:
        piece = replace(piece, output=replace(piece.output, prompt_logprobs=None))
    if piece.prompt_logprobs and job in scored:
        return replace(piece, prompt_logprobs=None)
    if piece.prompt_logprobs:
        scored.add(job)
    return piece
