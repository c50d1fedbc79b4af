"""Runs a request's jobs, and sends what comes of them: as one object, or as server-sent events."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from outrider.pipelines.mailroom import Job
from outrider.pipelines.outputs import Output, Piece
from outrider.platform.errors import InputError, OutriderError
from outrider.platform.requests.protocol import BaseRequest
from outrider.serve.api.choice import Choice
from outrider.serve.api.errors import Json, error_response, to_json
from outrider.serve.api.model import Model
from outrider.serve.backend import Update

log = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Kind(NamedTuple):
    id_prefix: str
    whole: str  # the `object` of a reply
    chunk: str


class Reply(Response):
    def __init__(
        self, kind: Kind, model: Model, fields: BaseRequest, jobs: Sequence[Job], choice: Callable[[Job, int], Choice]
    ) -> None:
        """`choice` makes one for a job, which it is given with its index."""
        self._backend, self._jobs, self._n = model.backend, jobs, jobs[0][1].n
        self._streams, self._options = fields.stream, fields.streaming
        self._choices = [choice(job, index) for index, job in enumerate(jobs) for _ in range(self._n)]
        self._prompt_tokens = sum(len(ids) for ids, _ in jobs)
        self._head = {
            "id": f"{kind.id_prefix}-{fields.request_id or secrets.token_hex(12)}",
            "object": kind.chunk if fields.stream else kind.whole,
            "created": int(time.time()),
            "model": model.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Listens for a disconnect all the while, since a reply that is queued or not streamed writes nothing."""
        answering = asyncio.create_task(self._answer(scope, receive, send))
        listening = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait((answering, listening), return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            answering.cancel()
            await asyncio.wait((answering,))
        if not answering.cancelled():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._backend.stream(self._jobs)) as updates:
            await anext(updates)  # a refusal comes in its place, while there is still a status to set
            if self._streams:
                last = await self._stream(updates, send)
            else:
                outputs = await self._collect(updates)
        if self._streams:
            await send({"type": "http.response.body", "body": last.encode()})
        else:
            is_large = outputs[0].logprobs is not None  # writing those out would stall the streams
            response = await asyncio.to_thread(self._whole, outputs) if is_large else self._whole(outputs)
            await response(scope, receive, send)

    async def _collect(self, updates: AsyncIterator[Update]) -> dict[int, Output]:
        outputs = {}
        async for update in updates:
            for job, piece in update:
                self._check(piece)
                if piece.output:
                    outputs[job * self._n + piece.sample] = piece.output
        return outputs

    def _whole(self, outputs: dict[int, Output]) -> Response:
        choices = [choice.show(_one_piece(outputs[index]), index) for index, choice in enumerate(self._choices)]
        return Json(self._head | {"choices": choices, "usage": self._usage()})

    async def _stream(self, updates: AsyncIterator[Update], send: Send) -> str:
        """Writes once for each update. Returns the events that end the stream, which lack [DONE] if it failed."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events: list[str] = []
        try:
            async for update in updates:
                for job, piece in update:
                    events.append(self._chunk(job * self._n + piece.sample, piece))
                body, events = "".join(events).encode(), []
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except Exception as error:
            if not isinstance(error, OutriderError | OSError):  # the second is a closed connection
                log.exception("A streamed reply failed")
            return "".join(events) + _event(bytes(error_response(error).body).decode())
        usage = self._head | {"choices": [], "usage": self._usage()}
        return (_event(to_json(usage)) if self._options.include_usage else "") + _event("[DONE]")

    def _chunk(self, index: int, piece: Piece) -> str:
        self._check(piece)
        if (shown := self._choices[index].show(piece, index)) is None:
            return ""
        chunk = self._head | {"choices": [shown]}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return _event(to_json(chunk))

    def _check(self, piece: Piece) -> None:
        if piece.error:
            if not isinstance(piece.error, InputError):  # whoever runs the server is the one who can mend it
                log.warning("A request to %s failed: %.500r", self._head["model"], str(piece.error))
            raise piece.error

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many samples it has."""
        generated = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in self._choices[:: self._n])},
        }


def _one_piece(output: Output) -> Piece:
    logprobs, of_prompt = output.logprobs or [], output.prompt_logprobs
    return Piece(0, output.text, output.token_ids, output=output, logprobs=logprobs, prompt_logprobs=of_prompt)


def _event(data: str) -> str:
    return f"data: {data}\n\n"


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
