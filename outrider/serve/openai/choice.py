"""Builds the `choices` of a response. A choice is one sample of one prompt."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from outrider.pipelines.engine.outputs import Piece, RoundMetrics
from outrider.platform.requests.protocol import BaseRequest
from outrider.serve.openai.logprobs import TokenTexts
from outrider.serve.openai.model import OpenAIModel


class ChoiceBuilder(ABC):
    """Turns one sample's pieces, in order, into the API's choices. A reply that is not streamed is a single piece."""

    def __init__(self, model: OpenAIModel, request: BaseRequest) -> None:
        self.tokens = self.cached_tokens = 0
        self._model, self._request = model, request
        self._traced = TokenTexts(model.tokenizer)

    def tokens_in(self, piece: Piece) -> int:
        """The number of tokens that this choice would write for the piece."""
        return len(piece.token_ids)

    def chunks(self, piece: Piece, index: int) -> Iterator[dict[str, Any]]:
        """The choice of each streamed chunk that the piece gives."""
        if (choice := self.build(piece, index)) is not None:
            yield choice

    def build(self, piece: Piece, index: int) -> dict[str, Any] | None:
        """The choice for a piece, or None if the piece has nothing to send yet."""
        self.tokens += len(piece.token_ids)
        output, request = piece.output, self._request
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": output and output.finish_reason}
        has_text = self._fill(choice, piece)
        if output:
            self.cached_tokens = output.stats.cached_tokens
            if request.stats:
                choice["stats"] = dict(output.stats)
        if request.trace:
            choice["trace"] = self._trace(piece)
        return choice if has_text or output or request.trace or choice["logprobs"] else None

    @abstractmethod
    def _fill(self, choice: dict[str, Any], piece: Piece) -> bool:
        """Adds the route's own fields. Returns whether they hold any text."""

    def _trace(self, piece: Piece) -> dict[str, Any]:
        if piece.canvas is not None:
            texts = TokenTexts(self._model.tokenizer)
            return {"canvas": [None if id < 0 else texts.push(id) for id in piece.canvas]}
        tokens = enumerate(piece.token_ids)
        return {
            "tokens": [{"text": self._traced.push(id), "source": self._source(at, piece.metrics)} for at, id in tokens]
        }

    def _source(self, at: int, metrics: RoundMetrics | None) -> str:
        if metrics is None or at >= metrics.accepted:
            return "target"
        if at in metrics.forced:
            return "forced"
        return "draft" if self._model.has_draft_model and at not in metrics.copied else "copied"
