"""Runs searches above the engines. To a mailroom it is an engine like any other."""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from outrider.actors.handle import RoleLost
from outrider.pipelines.guided.errand import Child, Errand
from outrider.pipelines.guided.path import Writer
from outrider.pipelines.guided.scorers import Scorers, Scores
from outrider.pipelines.guided.search import Judging, Search, Writing
from outrider.pipelines.guided.writers import Voice
from outrider.pipelines.mailroom import Mailroom, new_id
from outrider.pipelines.method import Method
from outrider.pipelines.outputs import Piece
from outrider.pipelines.sequence import Request, Room, Sequence, check_request
from outrider.pipelines.target_host import SILENCE_S, Report
from outrider.platform.cache import SlotTable
from outrider.platform.clock import Clock
from outrider.platform.errors import InputError, OutriderError, as_failure

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Company:
    """Who works for the searches."""

    voices: dict[Writer, Voice]
    engines: dict[Writer, Mailroom]
    scorers: Scorers | None
    overlaps: bool  # whether the scorers have devices of their own
    drafter_flops: float  # of the model that speculates for the target


class Conductor:
    def __init__(self, method: Method, options: Any, company: Company, max_searches: int, clock: Clock) -> None:
        self._method, self._options, self._company = method, options, company
        self._max_searches, self._clock = max_searches, clock
        target = company.voices["target"]
        self._room = Room(target.checkpoint.source, target.checkpoint.vocabulary, target.window, 0)
        self._waiting: OrderedDict[int, tuple[Request, float]] = OrderedDict()  # each with when it is due
        self._running: dict[int, Errand] = {}
        self._plain: set[int] = set()  # requests that asked for no search, and went straight to the target
        self._children: dict[int, Child] = {}
        self._judging: dict[futures.Future[Scores], list[tuple[Errand, Judging]]] = {}
        self._inbox, self._pieces = deque[Piece](), list[Piece]()

    def submit(self, requests: list[Request]) -> None:
        now = self._clock.now()
        self._waiting |= {request.id: (request, now + request.delay) for request in requests}

    def cancel(self, ids: list[int]) -> None:
        for id in ids:
            self._waiting.pop(id, None)
            if id in self._running:
                self._end(self._running[id])
        self._company.engines["target"].abandon(self._plain.intersection(ids))
        self._plain.difference_update(ids)

    def advance(self, seconds: float) -> Report:
        deadline = time.monotonic() + seconds
        while True:
            self._step()
            idle = not self._taken and (self._pieces or not self._waiting)
            if idle or time.monotonic() >= deadline + (0 if self._pieces else SILENCE_S):
                break
        pieces, self._pieces, load = self._pieces, [], self._company.engines["target"].load
        return Report(pieces, {}, load._replace(running=self._taken, waiting=len(self._waiting)))

    def inspect(self) -> None:
        for each in filter(None, (*self._company.engines.values(), self._company.scorers)):
            each.inspect()

    def recover(self, lost: RoleLost) -> None:
        """The engines and the scorers replace their own hosts, so a loss that gets here is for good."""
        raise OutriderError(str(lost))

    @property
    def slots(self) -> int:
        return self._company.engines["target"].load.slots

    @property
    def _taken(self) -> int:
        return len(self._running) + len(self._plain)

    def _step(self) -> None:
        self._admit()
        if self._judging and not self._children and not self._plain:
            futures.wait(self._judging, SILENCE_S, futures.FIRST_COMPLETED)
        self._collect_scores()
        self._collect_steps()
        for errand in list(self._running.values()):
            self._attend(errand)
        self._send_orders()
        if not (self._running or self._plain):
            self._collect_steps()  # which frees what was cancelled

    def _admit(self) -> None:
        while self._waiting and self._taken < self._max_searches:
            request, due = next(iter(self._waiting.values()))
            if (early := due - self._clock.now()) > 0:
                if self._taken or self._pieces:
                    return
                self._clock.sleep(early)
            del self._waiting[request.id]
            if request.params.speculate:
                with self._alone(request):
                    self._begin(request, due)
            else:
                self._plain.add(request.id)
                self._post("target", [replace(request, delay=0)])

    def _begin(self, request: Request, due: float) -> None:
        company, method = self._company, self._method
        check_request(request.prompt, request.params, self._room.vocabulary, self._room.window)
        _check_params(request, method, company)
        reply = Sequence(request, SlotTable(0), company.voices["target"].tokenizer, self._room)
        reply.due = due
        reply.admit(self._clock.now())
        search = Search(request, self._options, company.voices, company.overlaps)
        assert method.search
        errand = Errand(reply, search, method.search(search, self._options), company.voices, method.weighs)
        self._running[request.id] = errand

    def _attend(self, errand: Errand) -> None:
        with self._alone(errand.reply.request):
            piece = errand.advance(self._clock.now)
            self._dismiss(errand)
            if piece:
                self._pieces.append(piece)
                if piece.is_last:
                    self._end(errand)

    def _send_orders(self) -> None:
        """Steps first: an engine on an actor then works while a scorer in this process does."""
        requests, judgings = {writer: list[Request]() for writer in self._company.engines}, []
        for errand in self._running.values():
            orders, errand.search.orders = errand.search.orders, []
            for order in (order for order in orders if not order.pending.cancelled):
                if isinstance(order, Writing):
                    errand.children[id := new_id()] = child = Child(errand, order, errand.search.stats.target_passes)
                    self._children[id] = child
                    requests[order.writer].append(errand.request(id, order))
                else:
                    judgings.append((errand, order))
        for writer, own in requests.items():
            if own:
                self._post(writer, own)
        if judgings:
            assert self._company.scorers
            self._judging[self._company.scorers.submit([order.attempt for _, order in judgings])] = judgings

    def _post(self, writer: Writer, requests: list[Request]) -> None:
        (engine := self._company.engines[writer]).post(requests, self._inbox)
        if engine.loss:
            raise engine.loss

    def _collect_steps(self) -> None:
        for engine in self._company.engines.values():
            if engine.has_work:
                engine.drive(deque())
            if engine.loss:
                raise engine.loss
        while self._inbox:
            piece = self._inbox.popleft()
            if piece.request in self._plain:
                self._pieces.append(piece)
                self._plain -= {piece.request} if piece.is_last else set()
            elif child := self._children.get(piece.request):
                with self._alone(child.errand.reply.request):
                    self._receive(child, piece)

    def _receive(self, child: Child, piece: Piece) -> None:
        child.pieces.append(piece)
        if piece.error:
            raise piece.error
        if piece.output:
            del self._children[piece.request], child.errand.children[piece.request]
            child.errand.bill(child, piece.output.stats, self._company.drafter_flops)
            child.errand.written(child, piece.output)

    def _collect_scores(self) -> None:
        for future in [future for future in self._judging if future.done()]:
            for (errand, order), score in zip(self._judging.pop(future), future.result(), strict=True):
                if (request := errand.reply.request).id in self._running:
                    with self._alone(request):
                        errand.judged(order, score)

    def _dismiss(self, errand: Errand, everyone: bool = False) -> None:
        """Cancels the steps that the search has given up, and bills it for what they had cost."""
        for id, child in list(errand.children.items()):
            if everyone or child.order.pending.cancelled:
                del self._children[id], errand.children[id]
                engine = self._company.engines[child.order.writer]
                errand.bill(child, engine.stats(id), self._company.drafter_flops)
                engine.abandon([id])

    @contextmanager
    def _alone(self, request: Request) -> Iterator[None]:
        """An error in the block ends this request, and no other."""
        try:
            yield
        except Exception as error:
            log.debug("Request %d failed", request.id, exc_info=True)
            self._pieces.append(Piece(request.id, sample=request.sample, error=as_failure(error)))
            if request.id in self._running:
                self._end(self._running[request.id])

    def _end(self, errand: Errand) -> None:
        self._dismiss(errand, everyone=True)
        errand.close()
        del self._running[errand.reply.request.id]


def _check_params(request: Request, method: Method, company: Company) -> None:
    refused = {"prompt_logprobs": "scores no prompt"}
    if draft := company.voices.get("draft"):
        refused["logprobs"] = "keeps steps that the target never reads"
        if not draft.shares_ids:
            refused["logit_bias"] = "writes with two tokenizers here"
    for name, reason in refused.items():
        if getattr(request.params, name) is not None:
            raise InputError(f"{method.name} {reason}. Drop {name}, or set speculate to false.", key=(name,))
