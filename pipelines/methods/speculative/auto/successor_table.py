"""The table from which `auto` drafts when it has no draft model."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from outrider.pipelines.speculative.tree import TokenProbs

TARGET_TOP_K = 8  # the number of tokens that the target reports at each row
_KEPT = 12  # successors for each context
_MEMORY = 8  # the number of rows over which a context's probabilities are averaged
_MAX_CONTEXTS = 30_000
_PAIR_WEIGHT = 2  # the weight of each row with the same last two tokens, against 1 for the one-token context


@dataclass(slots=True)
class _Entry:
    rows: int = 0
    probs: TokenProbs = field(default_factory=dict)


class SuccessorTable:
    """The target's mean top-k after each token and each pair of tokens, taken from accepted and rejected rows."""

    def __init__(self) -> None:
        self._entries = OrderedDict[tuple[int, ...], _Entry]()

    def update(self, pair: tuple[int, ...], logprobs: Mapping[int, float]) -> None:
        seen = {token: math.exp(logprob) for token, logprob in logprobs.items()}
        for context in {pair, pair[-1:]}:
            entry = self._entries.setdefault(context, _Entry())
            self._entries.move_to_end(context)
            entry.rows = min(entry.rows + 1, _MEMORY)
            entry.probs = _blend(entry.probs, seen, 1 / entry.rows, _KEPT)
        while len(self._entries) > _MAX_CONTEXTS:
            self._entries.popitem(last=False)

    def predict(self, pair: tuple[int, ...], count: int) -> tuple[TokenProbs, bool]:
        """Returns the `count` likeliest successors, and whether the pair itself has been seen."""
        if not (short := self._entries.get(pair[-1:])):
            return {}, False
        long = self._entries.get(pair, _Entry())
        trust = _PAIR_WEIGHT * long.rows / (_PAIR_WEIGHT * long.rows + 1)
        return _blend(short.probs, long.probs, trust, count), long.rows > 0


def _blend(first: TokenProbs, second: TokenProbs, weight: float, count: int) -> TokenProbs:
    """The `count` likeliest tokens of a mixture in which `second` has this weight."""
    mixed = {token: (1 - weight) * prob for token, prob in first.items()}
    for token, prob in second.items():
        mixed[token] = mixed.get(token, 0.0) + weight * prob
    return {token: mixed[token] for token in heapq.nlargest(count, mixed, key=mixed.__getitem__)}
