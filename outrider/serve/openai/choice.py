"""One sample of one prompt, as the API shows it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from outrider.pipelines.engine.outputs import Piece, RoundMetrics
from outrider.platform.requests.protocol import BaseRequest
from outrider.serve.openai.logprobs import TokenTexts
from outrider.serve.openai.model import OpenAIModel


class ChoiceBuilder(ABC):
    """It is shown its pieces in order. A reply that is not streamed is one piece."""

    def __init__(self, model: OpenAIModel, fields: BaseRequest) -> None:
        self.tokens = self.cached_tokens = 0
        self._model, self._fields = model, fields
        self._traced = TokenTexts(model.tokenizer)

    def tokens_in(self, piece: Piece) -> int:
        """How many tokens the piece makes this choice show."""
        return len(piece.token_ids)

    def chunks(self, piece: Piece, index: int) -> Iterator[dict[str, Any]]:
        """The choice in each of the stream's chunks for this piece."""
        if (shown := self.show(piece, index)) is not None:
            yield shown

    def show(self, piece: Piece, index: int) -> dict[str, Any] | None:
        """None if there is nothing to tell yet."""
        self.tokens += len(piece.token_ids)
        output, fields = piece.output, self._fields
        shown: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": output and output.finish_reason}
        has_news = self._fill(shown, piece)
        if output:
            self.cached_tokens = output.stats.cached_tokens
            if fields.stats:
                shown["stats"] = dict(output.stats)
        if fields.trace:
            shown["trace"] = self._trace(piece)
        return shown if has_news or output or fields.trace or shown["logprobs"] else None

    @abstractmethod
    def _fill(self, shown: dict[str, Any], piece: Piece) -> bool:
        """Adds the route's own fields. Returns whether they hold any text."""

    def _trace(self, piece: Piece) -> dict[str, Any]:
        if piece.canvas is not None:
            texts = TokenTexts(self._model.tokenizer)
            return {"canvas": [None if id < 0 else texts.push(id) for id in piece.canvas]}
        tokens = enumerate(piece.token_ids)
        return {
            "tokens": [{"text": self._traced.push(id), "source": self._source(at, piece.metrics)} for at, id in tokens]
        }

    def _source(self, at: int, beat: RoundMetrics | None) -> str:
        if beat is None or at >= beat.accepted:
            return "target"
        if at in beat.forced:
            return "forced"
        return "draft" if self._model.has_draft_model and at not in beat.copied else "copied"
