"""POST /v1/chat/completions."""

from collections.abc import Iterator
from typing import Any

from outrider.pipelines.engine.outputs import Piece
from outrider.platform.requests import ChatRequest
from outrider.platform.requests.output_parser import ChatOutputParser
from outrider.platform.requests.processor import PreparedRequest
from outrider.platform.text.detokenizer import IncrementalDetokenizer
from outrider.serve.openai.body import Body
from outrider.serve.openai.choice import ChoiceBuilder
from outrider.serve.openai.logprobs import chat_logprobs
from outrider.serve.openai.model import OpenAIModel
from outrider.serve.openai.reply import GenerationResponse, ResponseType

_KIND = ResponseType("chatcmpl", "chat.completion", "chat.completion.chunk")


def create_chat_completion(model: OpenAIModel, body: Body, tenant: str | None) -> GenerationResponse:
    request = ChatRequest.read(body, model.limits)
    prepared = model.prepare(request, tenant)
    return GenerationResponse(_KIND, model, request, prepared.jobs, lambda *_: _ChatChoice(model, request, prepared))


class _ChatChoice(ChoiceBuilder):
    def __init__(self, model: OpenAIModel, fields: ChatRequest, prepared: PreparedRequest) -> None:
        super().__init__(model, fields)
        [(ids, self._params)], thinking, offer = prepared.jobs, prepared.reasoning_state, prepared.tool_config
        self._reader = ChatOutputParser(
            thinking, model.chat_format.tool_call_format, [each.name for each in offer.functions] if offer else []
        )
        self._has_sent_role = False
        self._marked: IncrementalDetokenizer | None = None  # the text over again, where the engine's lacks the markers
        if (offer or thinking != "no") and (hidden := model.chat_format.special_marker_ids()):
            self._marked = IncrementalDetokenizer.for_reply(model.tokenizer, ids, self._params.stop_strings, hidden)

    def chunks(self, piece: Piece, index: int) -> Iterator[dict[str, Any]]:
        """As at OpenAI, the role comes in a first chunk and the finish reason in a last one, and neither has text."""
        if not self._has_sent_role:
            self._has_sent_role = True
            yield self._textless_chunk(index) | {"delta": {"role": "assistant", "content": None}}
        for shown in super().chunks(piece, index):
            ending = {name: shown.pop(name) for name in ("finish_reason", "stats") if name in shown}
            if shown["delta"] or shown["logprobs"] or self._fields.trace:
                yield shown | {"delta": shown["delta"] or {"content": ""}, "finish_reason": None}
            if piece.output:
                yield self._textless_chunk(index) | {"delta": {}} | ending

    def _textless_chunk(self, index: int) -> dict[str, Any]:
        logprobs = None if self._params.logprobs is None else chat_logprobs(self._model.tokenizer, [], [])
        trace: dict[str, Any] = {"trace": {"tokens": []}} if self._fields.trace else {}
        return {"index": index, "logprobs": logprobs, "finish_reason": None, **trace}

    def _fill(self, shown: dict[str, Any], piece: Piece) -> bool:
        delta = self._reader.parse(self._text(piece), piece.is_last)
        if shown["finish_reason"] == "stop" and self._reader.has_whole_calls:
            shown["finish_reason"] = "tool_calls"
        if self._params.logprobs is not None:
            shown["logprobs"] = chat_logprobs(self._model.tokenizer, piece.token_ids, piece.logprobs)
        if self._fields.stream:
            shown["delta"] = delta
            return bool(delta)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        shown["message"] = {
            "role": "assistant",
            "content": None if self._reader.num_calls else "",
            "refusal": None,
        } | delta
        return True

    def _text(self, piece: Piece) -> str:
        if not self._marked:
            return piece.text
        ends = () if self._params.ignore_eos else self._model.tokenizer.eos_token_ids
        text = "".join(self._marked.push(id) for id in piece.token_ids if id not in ends and not self._marked.stopped)
        return text + self._marked.flush() if piece.is_last else text
