"""Runs searches above the engines. To a mailroom it is an engine like any other."""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from outrider.actors.handle import WorkerDiedError
from outrider.pipelines.engine.client import EngineClient, next_request_id
from outrider.pipelines.engine.outputs import EngineCoreOutputs, Piece
from outrider.pipelines.engine.request import ModelLimits, Request, validate_request
from outrider.pipelines.engine.sequence import Sequence
from outrider.pipelines.registry.search import SearchMethod
from outrider.pipelines.search.generator import GeneratorInfo
from outrider.pipelines.search.path import GeneratorRole
from outrider.pipelines.search.request_state import SearchRequestState, StepRequest
from outrider.pipelines.search.search import GenerateOp, ScoreOp, Search
from outrider.pipelines.workers.scorer_pool import ScorerPool
from outrider.pipelines.workers.target import OUTPUT_WAIT_S
from outrider.platform.core.clock import Clock
from outrider.platform.core.errors import InputError, OutriderError, as_request_error
from outrider.platform.models.reward.scorer import ScorerResults

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchContext:
    """Who works for the searches."""

    generators: dict[GeneratorRole, GeneratorInfo]
    clients: dict[GeneratorRole, EngineClient]
    scorers: ScorerPool | None
    scorer_has_own_device: bool  # whether the scorers have devices of their own
    drafter_flops: float  # of the model that speculates for the target


class SearchEngine:
    def __init__(
        self, method: SearchMethod, options: Any, company: SearchContext, max_searches: int, clock: Clock
    ) -> None:
        self._method, self._options, self._company = method, options, company
        self._max_searches, self._clock = max_searches, clock
        target = company.generators["target"]
        self._room = ModelLimits(target.checkpoint.source, target.checkpoint.vocab_size, target.max_model_len, 0)
        self._waiting: OrderedDict[int, tuple[Request, float]] = OrderedDict()  # each with when it is due
        self._running: dict[int, SearchRequestState] = {}
        self._plain: set[int] = set()  # requests that asked for no search, and went straight to the target
        self._children: dict[int, StepRequest] = {}
        self._judging: dict[futures.Future[ScorerResults], list[tuple[SearchRequestState, ScoreOp]]] = {}
        self._inbox, self._pieces = deque[Piece](), list[Piece]()

    def submit(self, requests: list[Request]) -> None:
        now = self._clock.now()
        self._waiting |= {request.id: (request, now + request.delay) for request in requests}

    def cancel(self, ids: list[int]) -> None:
        for id in ids:
            self._waiting.pop(id, None)
            if id in self._running:
                self._end(self._running[id])
        self._company.clients["target"].abort(self._plain.intersection(ids))
        self._plain.difference_update(ids)

    def advance(self, seconds: float) -> EngineCoreOutputs:
        deadline = time.monotonic() + seconds
        while True:
            self._step()
            idle = not self._taken and (self._pieces or not self._waiting)
            if idle or time.monotonic() >= deadline + (0 if self._pieces else OUTPUT_WAIT_S):
                break
        pieces, self._pieces, load = self._pieces, [], self._company.clients["target"].scheduler_stats
        return EngineCoreOutputs(pieces, {}, load._replace(num_running=self._taken, num_waiting=len(self._waiting)))

    def inspect(self) -> None:
        for each in filter(None, (*self._company.clients.values(), self._company.scorers)):
            each.inspect()

    def recover(self, lost: WorkerDiedError) -> None:
        """The engines and the scorers replace their own hosts, so a loss that gets here is for good."""
        raise OutriderError(str(lost))

    @property
    def slots(self) -> int:
        return self._company.clients["target"].scheduler_stats.num_kv_slots

    @property
    def _taken(self) -> int:
        return len(self._running) + len(self._plain)

    def _step(self) -> None:
        self._admit()
        if self._judging and not self._children and not self._plain:
            futures.wait(self._judging, OUTPUT_WAIT_S, futures.FIRST_COMPLETED)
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
        validate_request(request.prompt, request.params, self._room.vocab_size, self._room.max_model_len)
        _check_params(request, method, company)
        reply = Sequence(request, company.generators["target"].tokenizer, self._room, due)
        reply.admit(self._clock.now())
        search = Search(request, self._options, company.generators, company.scorer_has_own_device)
        errand = SearchRequestState(
            reply, search, method.search(search, self._options), company.generators, method.return_token_stats
        )
        self._running[request.id] = errand

    def _attend(self, errand: SearchRequestState) -> None:
        with self._alone(errand.reply.request):
            piece = errand.advance(self._clock.now)
            self._dismiss(errand)
            if piece:
                self._pieces.append(piece)
                if piece.is_last:
                    self._end(errand)

    def _send_orders(self) -> None:
        """Steps first: an engine on an actor then works while a scorer in this process does."""
        requests, judgings = {writer: list[Request]() for writer in self._company.clients}, []
        for errand in self._running.values():
            orders, errand.search.ops = errand.search.ops, []
            for order in (order for order in orders if not order.pending.cancelled):
                if isinstance(order, GenerateOp):
                    errand.step_requests[id := next_request_id()] = child = StepRequest(
                        errand, order, errand.search.stats.target_passes
                    )
                    self._children[id] = child
                    requests[order.generator].append(errand.make_step_request(id, order))
                else:
                    judgings.append((errand, order))
        for writer, own in requests.items():
            if own:
                self._post(writer, own)
        if judgings:
            assert self._company.scorers
            self._judging[self._company.scorers.submit([order.input for _, order in judgings])] = judgings

    def _post(self, writer: GeneratorRole, requests: list[Request]) -> None:
        (engine := self._company.clients[writer]).submit_requests(requests, self._inbox)
        if engine.fatal_error:
            raise engine.fatal_error

    def _collect_steps(self) -> None:
        for engine in self._company.clients.values():
            if engine.has_work:
                engine.run_engine(deque())
            if engine.fatal_error:
                raise engine.fatal_error
        while self._inbox:
            piece = self._inbox.popleft()
            if piece.request in self._plain:
                self._pieces.append(piece)
                self._plain -= {piece.request} if piece.is_last else set()
            elif child := self._children.get(piece.request):
                with self._alone(child.parent.reply.request):
                    self._receive(child, piece)

    def _receive(self, child: StepRequest, piece: Piece) -> None:
        child.pieces.append(piece)
        if piece.error:
            raise piece.error
        if piece.output:
            del self._children[piece.request], child.parent.step_requests[piece.request]
            child.parent.record_usage(child, piece.output.stats, self._company.drafter_flops)
            child.parent.finish_step(child, piece.output)

    def _collect_scores(self) -> None:
        for future in [future for future in self._judging if future.done()]:
            for (errand, order), score in zip(self._judging.pop(future), future.result(), strict=True):
                if (request := errand.reply.request).id in self._running:
                    with self._alone(request):
                        errand.finish_score(order, score)

    def _dismiss(self, errand: SearchRequestState, everyone: bool = False) -> None:
        """Cancels the steps that the search has given up, and bills it for what they had cost."""
        for id, child in list(errand.step_requests.items()):
            if everyone or child.op.pending.cancelled:
                del self._children[id], errand.step_requests[id]
                engine = self._company.clients[child.op.generator]
                errand.record_usage(child, engine.stats(id), self._company.drafter_flops)
                engine.abort([id])

    @contextmanager
    def _alone(self, request: Request) -> Iterator[None]:
        """An error in the block ends this request, and no other."""
        try:
            yield
        except Exception as error:
            log.debug("Request %d failed", request.id, exc_info=True)
            self._pieces.append(Piece(request.id, sample=request.sample, error=as_request_error(error)))
            if request.id in self._running:
                self._end(self._running[request.id])

    def _end(self, errand: SearchRequestState) -> None:
        self._dismiss(errand, everyone=True)
        errand.close()
        del self._running[errand.reply.request.id]


def _check_params(request: Request, method: SearchMethod, company: SearchContext) -> None:
    refused = {"prompt_logprobs": "scores no prompt"}
    if draft := company.generators.get("draft"):
        refused["logprobs"] = "keeps steps that the target never reads"
        if not draft.shares_ids:
            refused["logit_bias"] = "writes with two tokenizers here"
    for name, reason in refused.items():
        if getattr(request.params, name) is not None:
            raise InputError(f"{method.name} {reason}. Drop {name}, or set speculate to false.", key=(name,))
