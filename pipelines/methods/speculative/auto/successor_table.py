"""What the target has predicted after each token and each pair, in rejected rows too. It guesses at no cost."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from outrider.pipelines.speculative.tree import TokenProbs

TARGET_TOP_K = 8  # that the target reports at each row
_KEPT = 12  # for each context
_MEMORY = 8  # rows, over which a context's probabilities are averaged
_MAX_CONTEXTS = 30_000
_PAIR_WEIGHT = 2  # of a row that had the same two last tokens, against all those that had the same one


@dataclass(slots=True)
class _Habit:
    rows: int = 0
    chances: TokenProbs = field(default_factory=dict)


class SuccessorTable:
    def __init__(self) -> None:
        self._habits = OrderedDict[tuple[int, ...], _Habit]()

    def update(self, pair: tuple[int, ...], logprobs: Mapping[int, float]) -> None:
        seen = {token: math.exp(logprob) for token, logprob in logprobs.items()}
        for context in {pair, pair[-1:]}:
            habit = self._habits.setdefault(context, _Habit())
            self._habits.move_to_end(context)
            habit.rows = min(habit.rows + 1, _MEMORY)
            habit.chances = _blend(habit.chances, seen, 1 / habit.rows, _KEPT)
        while len(self._habits) > _MAX_CONTEXTS:
            self._habits.popitem(last=False)

    def predict(self, pair: tuple[int, ...], count: int) -> tuple[TokenProbs, bool]:
        """And whether the pair itself has been seen."""
        if not (short := self._habits.get(pair[-1:])):
            return {}, False
        long = self._habits.get(pair, _Habit())
        trust = _PAIR_WEIGHT * long.rows / (_PAIR_WEIGHT * long.rows + 1)
        return _blend(short.chances, long.chances, trust, count), long.rows > 0


def _blend(first: TokenProbs, second: TokenProbs, share: float, count: int) -> TokenProbs:
    """The likeliest of a mixture that has this share of the second."""
    mixed = {token: (1 - share) * chance for token, chance in first.items()}
    for token, chance in second.items():
        mixed[token] = mixed.get(token, 0.0) + share * chance
    return {token: mixed[token] for token in heapq.nlargest(count, mixed, key=mixed.__getitem__)}
