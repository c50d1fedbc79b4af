"""What the scorers that run a model share: each attempt succeeds or fails by itself."""

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from outrider.platform.core.errors import InputError, OutriderError, first_line
from outrider.platform.models.reward.formats import RewardModelSpec
from outrider.platform.models.reward.scorer import Scorer, ScorerInput, ScorerOutput, ScorerResults

log = logging.getLogger(__name__)

EncodedInput = tuple[Any, str]  # what `RewardModelSpec.show` gave, and the attempt's kind of cache


class ModelScorer(Scorer):
    description: str  # these four as in `Model`
    weight_bytes: int
    slot_bytes = capacity = 0

    def __init__(self, name: str, reading: RewardModelSpec, window: int) -> None:
        self._name, self._reading, self._window = name, reading, window

    def score(self, attempts: Sequence[ScorerInput]) -> ScorerResults:
        shown = [self._show(attempt) for attempt in attempts]
        scores = iter(self._score([each for each in shown if not isinstance(each, OutriderError)]))
        return [each if isinstance(each, OutriderError) else next(scores) for each in shown]

    @abstractmethod
    def _run(self, batch: list[EncodedInput]) -> list[ScorerOutput]: ...

    def _show(self, attempt: ScorerInput) -> EncodedInput | OutriderError:
        try:
            shown = self._reading.encode(attempt)
        except Exception as error:  # such as a template's, or a tokenizer's for text that is not Unicode
            return InputError(f"The scorer {self._name} cannot read this prompt and reply: {first_line(error)}")
        length = len(shown.ids if self._reading.causal else shown["input_ids"])
        if length > self._window:
            return InputError(
                f"The scorer {self._name} has a window of {self._window:,} tokens, and this reply needs {length:,}. "
                "Nothing is cut off: shorten the prompt, lower max_tokens, or use a scorer with a longer window."
            )
        if 0 < self.capacity < length:
            return InputError(
                f"The scorer {self._name} has a cache of {self.capacity:,} tokens, and this reply needs {length:,}. "
                "Raise cache_tokens."
            )
        return shown, attempt.cache_namespace

    def _score(self, batch: list[EncodedInput]) -> ScorerResults:
        """A batch that fails is halved until the attempt at fault stands alone."""
        try:
            scores = self._run(batch)
            if all(math.isfinite(reward) for score in scores for reward in score.rewards):
                return list(scores)
            fault = "returned NaN. Its weights may be damaged, or overflow their type: try dtype: float32."
        except Exception as error:
            log.debug("A scorer failed", exc_info=True)
            fault = f"failed: {type(error).__name__}: {first_line(error)}"
        self.reset()  # a NaN may have spread to a prefix that others share
        if len(batch) == 1:
            return [OutriderError(f"The scorer {self._name} {fault}")]
        return [*self._score(batch[: len(batch) // 2]), *self._score(batch[len(batch) // 2 :])]
