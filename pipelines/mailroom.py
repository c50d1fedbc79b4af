"""The callers' side of one engine. It has no thread of its own: whoever is waiting drives the engine for everyone."""

import itertools
import secrets
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

from outrider.actors.handle import Handle
from outrider.pipelines.outputs import Piece
from outrider.pipelines.sequence import Request
from outrider.platform.errors import OutriderError
from outrider.platform.sampling import SamplingParams

Job = tuple[list[int], SamplingParams]

_ids = itertools.count()


class Mailroom:
    def __init__(self, target: Handle) -> None:
        self._target: Handle | None = target
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        self._inboxes: dict[int, deque[Piece]] = {}  # by unfinished request
        self._abandoned: deque[int] = deque()

    @property
    def is_open(self) -> bool:
        return self._target is not None

    def stream(self, jobs: Sequence[Job], seconds: float) -> Generator[tuple[int, Piece], None, None]:
        """Pieces, each with the index of its job. The engine runs for `seconds` between reports."""
        inbox: deque[Piece] = deque()
        pending = self._submit(jobs, inbox)
        try:
            while pending:
                while not inbox:
                    self._drive(inbox, seconds)
                piece = inbox.popleft()
                yield (pending.pop(piece.request) if piece.is_last else pending[piece.request]), piece
        finally:
            # The garbage collector can get here in the middle of a step, so the next step does the cancelling.
            self._abandoned.extend(pending)

    def close(self) -> None:
        """Waits for the step in progress. Replies that are unfinished then fail."""
        with self._turn():
            self._target = None

    def _submit(self, jobs: Sequence[Job], inbox: deque[Piece]) -> dict[int, int]:
        requests, indices = [], {}
        for index, (prompt, params) in enumerate(jobs):
            seed = secrets.randbits(53) if params.seed is None else params.seed  # 53 bits survive JSON
            for sample in range(params.n):
                requests.append(request := Request(next(_ids), prompt, params, seed, sample))
                indices[request.id] = index
        with self._turn():
            self._engine().call("submit", requests).result()
            self._inboxes |= dict.fromkeys(indices, inbox)
        return indices

    def _drive(self, inbox: deque[Piece], seconds: float) -> None:
        with self._turn():
            if inbox:  # another caller's step filled it meanwhile
                return
            engine = self._engine()
            abandoned = [self._abandoned.popleft() for _ in range(len(self._abandoned))]
            try:
                if unfinished := [id for id in abandoned if self._inboxes.pop(id, None) is not None]:
                    engine.call("cancel", unfinished).result()
                for piece in engine.call("advance", seconds).result():
                    self._deliver(piece)
            except BaseException:  # such as Ctrl-C in mid-step, after which no request's state can be trusted
                self._target = None
                raise

    def _deliver(self, piece: Piece) -> None:
        if piece.request in self._inboxes:
            self._inboxes[piece.request].append(piece)
            if piece.is_last:
                del self._inboxes[piece.request]

    def _engine(self) -> Handle:
        if self._target is None:
            raise OutriderError("The decoder was closed or restarted while this reply was being written.")
        return self._target

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Holds the lock. The turnstile keeps the thread that drives the engine from retaking it ahead of a waiter."""
        with self._turnstile:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()
