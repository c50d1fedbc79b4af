"""A gateway's end of the channel: one replica, as a stream of updates for each request."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from outrider.actors.rpc.async_connection import AsyncConnection
from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.outputs import SchedulerStats
from outrider.platform.core.errors import OutriderError
from outrider.serve.backend import StreamUpdate, UnavailableError
from outrider.serve.deployment.replica_server import ReplicaMessage, StreamEvent

_ANSWER_S = 0.25  # for a fresh load, after which the last one will do
_GONE = "The replica that had this request is gone. Send it again."


@dataclass
class _Inbox:
    """Updates pile up here while a client does not read, so the channel never waits for one."""

    news: deque[StreamEvent] = field(default_factory=deque)
    woken: asyncio.Event = field(default_factory=asyncio.Event)

    def put(self, news: StreamEvent) -> None:
        if isinstance(news, list) and self.news and isinstance(last := self.news[-1], list) and last:
            last += news
        else:
            self.news.append(news)
        self.woken.set()

    async def get(self) -> StreamEvent:
        while not self.news:
            self.woken.clear()
            await self.woken.wait()
        return self.news.popleft()


class ReplicaClient(AsyncConnection):
    def __init__(self, silence_s: float) -> None:
        """A replica that sends nothing for `silence_s` is frozen or cut off, and counts as gone."""
        super().__init__()
        self.load: SchedulerStats | None = None  # while its engine works
        self.sequences = 0  # that it has in hand from this gateway
        self.heard, self.lost = asyncio.Event(), asyncio.Event()
        self._silence_s, self._reports = silence_s, 0
        self._numbers, self._inboxes = itertools.count(1), dict[int, _Inbox]()

    async def stream(self, jobs: Sequence[Job]) -> AsyncGenerator[StreamUpdate, None]:
        if self.lost.is_set():
            raise UnavailableError(_GONE)
        number, samples = next(self._numbers), sum(params.n for _, params in jobs)
        self.send(number, list(jobs))
        inbox = self._inboxes[number] = _Inbox()
        self.sequences += samples
        try:
            while (news := await inbox.get()) is not None:
                if isinstance(news, OutriderError):
                    raise news
                yield news
        finally:
            self.sequences -= samples
            if self._inboxes.pop(number, None):
                self.send(number)

    async def refresh(self) -> None:
        self.heard.clear()
        self.send(0)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.heard.wait(), _ANSWER_S)

    def close(self) -> None:
        self._transport.abort()

    def receive(self, _: int, report: ReplicaMessage) -> None:
        self.load, self._reports = report.load, self._reports + 1
        self.heard.set()
        for number, news in report.news:
            if inbox := self._inboxes.get(number) if isinstance(news, list) else self._inboxes.pop(number, None):
                inbox.put(news)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._watch(-1)

    def connection_lost(self, error: Exception | None) -> None:
        self.load = None
        self.lost.set()
        self.heard.set()
        while self._inboxes:
            self._inboxes.popitem()[1].put(UnavailableError(_GONE))

    def _watch(self, reports_before: int) -> None:
        if self._reports == reports_before:
            self.close()
        elif not self.lost.is_set():
            asyncio.get_running_loop().call_later(self._silence_s, self._watch, self._reports)
