"""What the HTTP side knows of a served decoder. Its engines may be in this process or on replicas."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Protocol

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.outputs import Piece, SchedulerStats
from outrider.platform.core.errors import OutriderError

StreamUpdate = list[tuple[int, Piece]]  # in order, each with the index of its job


class OverloadedError(OutriderError):
    """The queue is full. The same request may succeed later."""


class UnavailableError(OutriderError):
    """No engine can take the request, or the one that had it is gone."""


class EngineBackend(Protocol):
    def stream(self, jobs: Sequence[Job]) -> AsyncGenerator[StreamUpdate, None]:
        """Yields an empty update once the jobs are queued, and then pieces until every sample has had its last.

        Closing or cancelling it cancels the jobs. It raises `OverloadedError` only in place of that first update, and
        `UnavailableError` at any time. A sample that fails alone ends with a piece that holds its error.
        """

    async def scheduler_stats(self) -> dict[str, SchedulerStats]:
        """Of each working engine, by a name for it. It is quick however busy they are, and empty if none works."""


@dataclass(frozen=True)
class ServedModel:
    name: str  # the `model` of a request
    decoder: Decoder  # for its config, tokenizer, window and `job`. Only the backend may start it
    backend: EngineBackend
