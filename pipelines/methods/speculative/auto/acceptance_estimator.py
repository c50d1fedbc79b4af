"""How often guesses of each kind turn out right. It starts from a prior, and learns from committed text alone."""

from bisect import bisect_right
from typing import NamedTuple

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 20)  # where each class of match begins
_MATCH_PRIORS = (0.0, 0.2, 0.35, 0.5, 0.6, 0.72, 0.85, 0.93)
_CONFIDENCES = (1e-9, 0.04, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)  # where each class of confidence begins
_TRUST = (1.0, 0.55, 0.8)  # in a confidence of the draft model, and of a habit after one token and after two
_PRIOR_WEIGHT = 8
_MEMORY = 200  # observations, so that the rates follow a change of workload


class RunningRate:
    def __init__(self, prior: float) -> None:
        self._prior, self._hits, self._trials = prior, 0.0, 0.0
        self.value = prior

    def observe(self, outcome: float) -> None:
        self._hits, self._trials = self._hits + outcome, self._trials + 1
        self.decay()

    def decay(self) -> None:
        """Moves a little toward the prior."""
        self._hits, self._trials = self._hits * (1 - 1 / _MEMORY), self._trials * (1 - 1 / _MEMORY)
        self.value = (self._hits + _PRIOR_WEIGHT * self._prior) / (self._trials + _PRIOR_WEIGHT)


class DraftFeatures(NamedTuple):
    """Why a token is guessed."""

    sampled: bool
    match_length: int  # of the longest earlier occurrence that it followed; 0 for none
    ambiguous: bool  # whether an equally long occurrence was followed by something else
    confidence: float | None  # the guesser's; None if it was not asked
    table_context_length: int = (
        0  # if the guesser is the target's habits: how many of the last tokens they knew together
    )


class AcceptanceEstimator:
    def __init__(self) -> None:
        self._rates: dict[tuple[bool, int, bool, int, int], RunningRate] = {}

    def rate(self, evidence: DraftFeatures) -> RunningRate:
        match = bisect_right(_MATCH_LENGTHS, evidence.match_length)
        confidence = -1 if evidence.confidence is None else bisect_right(_CONFIDENCES, evidence.confidence)
        kind = (evidence.sampled, match, evidence.ambiguous, confidence, evidence.table_context_length)
        if kind not in self._rates:
            copied = _MATCH_PRIORS[match] * (0.6 if evidence.ambiguous else 1)
            self._rates[kind] = RunningRate(_prior(copied, confidence, _TRUST[evidence.table_context_length]))
        return self._rates[kind]


def _prior(copied: float, confidence_class: int, trust: float) -> float:
    if confidence_class < 0:
        return copied
    if confidence_class == 0:  # the guesser was asked, and did not name it
        return copied * (copied / 3 if trust == 1 else 1 - trust / 2)
    confidence = trust * sum((*_CONFIDENCES, 1.0)[confidence_class - 1 : confidence_class + 1]) / 2
    return 1 - (1 - confidence) * (1 - 0.6 * copied)
