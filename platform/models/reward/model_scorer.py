"""The base class of the scorers that run a model."""

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from outrider.platform.core.errors import InputError, OutriderError, first_line
from outrider.platform.models.reward.formats import RewardModelSpec
from outrider.platform.models.reward.scorer import Scorer, ScorerInput, ScorerOutput, ScorerResults

log = logging.getLogger(__name__)

EncodedInput = tuple[Any, str]  # the result of `RewardModelSpec.encode`, and the input's prefix cache namespace


class ModelScorer(Scorer):
    """Encodes and scores a batch so that a bad input fails alone. A subclass implements `_run`."""

    description: str  # these four attributes are as in `Model`
    weight_bytes: int
    slot_bytes = num_kv_slots = 0

    def __init__(self, name: str, spec: RewardModelSpec, max_model_len: int) -> None:
        self._name, self._spec, self._max_model_len = name, spec, max_model_len

    def score(self, inputs: Sequence[ScorerInput]) -> ScorerResults:
        encoded = [self._encode(each) for each in inputs]
        scores = iter(self._score([each for each in encoded if not isinstance(each, OutriderError)]))
        return [each if isinstance(each, OutriderError) else next(scores) for each in encoded]

    @abstractmethod
    def _run(self, batch: list[EncodedInput]) -> list[ScorerOutput]: ...

    def _encode(self, input: ScorerInput) -> EncodedInput | OutriderError:
        try:
            encoded = self._spec.encode(input)
        except Exception as error:  # a chat template may raise, and so may a tokenizer on invalid Unicode
            return InputError(f"The scorer {self._name} cannot read this prompt and reply: {first_line(error)}")
        length = len(encoded.ids if self._spec.causal else encoded["input_ids"])
        if length > self._max_model_len:
            return InputError(
                f"The scorer {self._name} has a window of {self._max_model_len:,} tokens, and this reply needs "
                f"{length:,}. Nothing is cut off: shorten the prompt, lower max_tokens, or use a longer window."
            )
        if 0 < self.num_kv_slots < length:
            return InputError(
                f"The scorer {self._name} has a cache of {self.num_kv_slots:,} tokens, and this reply needs "
                f"{length:,}. Raise cache_tokens."
            )
        return encoded, input.cache_namespace

    def _score(self, batch: list[EncodedInput]) -> ScorerResults:
        """Scores a batch. A batch that fails is split in halves until the input at fault is alone."""
        try:
            scores = self._run(batch)
            if all(math.isfinite(reward) for score in scores for reward in score.rewards):
                return list(scores)
            problem = "returned NaN. Its weights may be damaged, or overflow their type: try dtype: float32."
        except Exception as error:
            log.debug("A scorer failed", exc_info=True)
            problem = f"failed: {type(error).__name__}: {first_line(error)}"
        self.reset()  # a NaN may have spread to a prefix that other inputs share
        if len(batch) == 1:
            return [OutriderError(f"The scorer {self._name} {problem}")]
        return [*self._score(batch[: len(batch) // 2]), *self._score(batch[len(batch) // 2 :])]
