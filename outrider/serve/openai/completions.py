"""POST /v1/completions."""

from typing import Any

from outrider.pipelines.engine.client import Job
from outrider.pipelines.engine.outputs import Piece, TokenLogprob
from outrider.platform.requests import CompletionRequest
from outrider.serve.openai.body import Body
from outrider.serve.openai.choice import ChoiceBuilder
from outrider.serve.openai.logprobs import TokenTexts, text_logprobs
from outrider.serve.openai.model import OpenAIModel
from outrider.serve.openai.reply import GenerationResponse, ResponseType

_KIND = ResponseType("cmpl", "text_completion", "text_completion")


def create_completion(model: OpenAIModel, body: Body, tenant: str | None) -> GenerationResponse:
    request = CompletionRequest.read(body, model.limits)
    jobs = model.prepare(request, tenant).jobs
    return GenerationResponse(
        _KIND, model, request, jobs, lambda job, at: _TextChoice(model, request, job, request.prompts[at])
    )


class _TextChoice(ChoiceBuilder):
    _fields: CompletionRequest

    def __init__(self, model: OpenAIModel, fields: CompletionRequest, job: Job, prompt: str | list[int]) -> None:
        super().__init__(model, fields)
        self._prompt, self._prompt_ids, self._owes_echo = prompt, job[0], fields.echo
        self._texts, self._offset = TokenTexts(model.tokenizer), 0

    def tokens_in(self, piece: Piece) -> int:
        return len(piece.token_ids) + self._owes_echo * len(self._prompt_ids)

    def _fill(self, shown: dict[str, Any], piece: Piece) -> bool:
        text, ids, tokenizer = piece.text, piece.token_ids, self._model.tokenizer
        logprobs: list[TokenLogprob | None] = [*piece.logprobs]
        if self._fields.only_echoes:  # the engine cannot do less than one token
            text, ids, logprobs, self.tokens, shown["finish_reason"] = "", [], [], 0, "length"
        echo = None
        if self._owes_echo and piece.token_ids:
            echo = (
                self._prompt
                if isinstance(self._prompt, str)
                else tokenizer.decode_with_special_tokens(self._prompt_ids)
            )
            text, self._owes_echo = echo + text, False
        if self._fields.logprobs is not None:
            offsets = []
            if echo is not None:
                offsets, self._offset = self._offsets_in(echo), len(echo)
                logprobs = [None, *(piece.prompt_logprobs or ()), *logprobs]
            for id in ids:
                offsets.append(self._offset)
                self._offset += len(self._texts.push(id))
            shown["logprobs"] = text_logprobs(
                tokenizer, ids if echo is None else self._prompt_ids + ids, logprobs, offsets
            )
        shown["text"] = text
        return bool(text)

    def _offsets_in(self, prompt: str) -> list[int]:
        """The tokenizer may have added a start token, or a space, that the text does not have."""
        tokenizer, offsets, at = self._model.tokenizer, [], 0
        texts = TokenTexts(tokenizer)
        for id in self._prompt_ids:
            offsets.append(at)
            text = tokenizer.token_bytes(id).decode() if id in tokenizer.special_ids else texts.push(id)
            at += next((len(each) for each in (text, text.lstrip()) if prompt.startswith(each, at)), 0)
        return offsets
