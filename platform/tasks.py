"""Synthetic tasks after ParallelBench: list edits and 4x4 puzzles whose valid answers are known exactly.

A prompt is the task's name, its arguments, its items and `=`, as in `replace 1 x a b c =`. Each item is one word, and
indices count from 0.
"""

import random
import string
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import permutations

Words = tuple[str, ...]
Marginal = dict[str, float]

END, MASK, UNKNOWN = "<end>", "<mask>", "<unk>"
LETTERS = tuple(string.ascii_lowercase)
_INDICES = tuple(map(str, range(16)))
_DIGITS, _BLANK, _CLUES = ("1", "2", "3", "4"), "_", 6


class AnswerSet(ABC):
    """The valid answers to one prompt. They have one length, and are equally likely."""

    length: int

    @abstractmethod
    def sample(self, rng: random.Random) -> Words: ...

    @abstractmethod
    def _marginals(self, known: Mapping[int, str]) -> list[Marginal] | None: ...

    def marginals(self, known: Mapping[int, str], canvas: int) -> list[Marginal] | None:
        """The distribution of the word at each canvas position, over the answers that agree with the `known` words.

        Positions after the answer hold END. The result is None if no answer agrees.
        """
        if any(word != END for position, word in known.items() if position >= self.length):
            return None
        inside = self._marginals({position: word for position, word in known.items() if position < self.length})
        return None if inside is None else (inside + [{END: 1.0}] * (canvas - self.length))[:canvas]

    def accepts(self, words: Sequence[str]) -> bool:
        return len(words) == self.length and self._marginals(dict(enumerate(words))) is not None


class ListedAnswers(AnswerSet):
    """An answer set that is small enough to list."""

    def __init__(self, outputs: Iterable[Sequence[str]]) -> None:
        self.outputs = [tuple(output) for output in outputs]
        if not self.outputs:
            raise ValueError("The task has no answer.")
        self.length = len(self.outputs[0])

    def sample(self, rng: random.Random) -> Words:
        return rng.choice(self.outputs)

    def _marginals(self, known: Mapping[int, str]) -> list[Marginal] | None:
        agreeing = self.outputs
        for position, word in known.items():
            agreeing = [output for output in agreeing if output[position] == word]
        return [_frequencies(column) for column in zip(*agreeing, strict=True)] if agreeing else None


class PermutedAnswers(AnswerSet):
    """All the permutations of some items. Each open position is equally likely to get any unused item."""

    def __init__(self, items: Words) -> None:
        self._items, self.length = items, len(items)

    def sample(self, rng: random.Random) -> Words:
        return tuple(rng.sample(self._items, self.length))

    def _marginals(self, known: Mapping[int, str]) -> list[Marginal] | None:
        unused = list((Counter(self._items) - Counter(known.values())).elements())
        if len(unused) + len(known) != self.length:
            return None
        frequencies = _frequencies(unused)
        return [{known[position]: 1.0} if position in known else frequencies for position in range(self.length)]


@dataclass(frozen=True)
class SyntheticTask:
    """One kind of task: how to make random arguments for it, and how to find the valid answers to them."""

    answers: Callable[[Words], AnswerSet]  # raises ValueError if the arguments are not valid
    random_arguments: Callable[[random.Random, int], Sequence[str]]  # given a list size, which puzzles ignore


def make_prompt(task: str, rng: random.Random, size: int) -> str:
    return " ".join((task, *TASKS[task].random_arguments(rng, size), "="))


def answers_to(prompt: str) -> AnswerSet | None:
    """The valid answers to a prompt, or None if the prompt is not one of the tasks."""
    words = tuple(prompt.split())
    if len(words) < 3 or words[0] not in TASKS or words[-1] != "=" or "=" in words[:-1]:
        return None
    try:
        return TASKS[words[0]].answers(words[1:-1])
    except ValueError:
        return None


def solves(prompt: str, reply: str) -> bool:
    """Whether `reply` is a valid answer to the task in `prompt`."""
    answers = answers_to(prompt)
    return answers is not None and answers.accepts(reply.split())


def _frequencies(words: Sequence[str]) -> Marginal:
    return {word: words.count(word) / len(words) for word in dict.fromkeys(words)}


def _letters(rng: random.Random, size: int) -> list[str]:
    return rng.sample(LETTERS, size)


def _edit(added: int, removed: int, indexed: bool) -> SyntheticTask:
    """A task that inserts, removes or replaces an item. The arguments are any index, any new item, and the list."""

    def answers(words: Words) -> AnswerSet:
        new, items = words[indexed : indexed + added], words[indexed + added :]
        positions = [at for at in range(len(items) + 1 - removed) if items and (not indexed or str(at) == words[0])]
        return ListedAnswers(items[:at] + new + items[at + removed :] for at in positions)

    def random_arguments(rng: random.Random, size: int) -> list[str]:
        index = [str(rng.randrange(size + 1 - removed))] if indexed else []
        return index + _letters(rng, added + size)

    return SyntheticTask(answers, random_arguments)


@cache
def _latin_squares() -> list[tuple[int, ...]]:
    """All 576 Latin squares of the numbers 0 to 3, each flattened row by row."""
    squares: list[tuple[int, ...]] = [()]
    for _ in range(4):
        longer = (square + row for square in squares for row in permutations(range(4)))
        squares = [cells for cells in longer if all(len(set(cells[at::4])) == len(cells) // 4 for at in range(4))]
    return squares


@cache
def _sudoku_grids() -> list[Words]:
    """The 288 squares in which each box has every digit."""
    boxes = [(at, at + 1, at + 4, at + 5) for at in (0, 2, 8, 10)]
    valid = (square for square in _latin_squares() if all(len({square[at] for at in box}) == 4 for box in boxes))
    return [tuple(_DIGITS[cell] for cell in square) for square in valid]


def _latin(symbols: Words) -> AnswerSet:
    if not len(symbols) == len(set(symbols)) == 4:
        raise ValueError("A Latin square takes four different symbols.")
    return ListedAnswers([symbols[cell] for cell in square] for square in _latin_squares())


def _sudoku(cells: Words) -> ListedAnswers:
    if len(cells) != 16:
        raise ValueError("A sudoku has 16 cells.")
    return ListedAnswers(grid for grid in _sudoku_grids() if all(cells[at] in (_BLANK, grid[at]) for at in range(16)))


def _random_sudoku(rng: random.Random, size: int) -> Words:
    """The cells of a random sudoku that has a single solution."""
    while True:
        grid, shown = rng.choice(_sudoku_grids()), rng.sample(range(16), _CLUES)
        cells = tuple(digit if at in shown else _BLANK for at, digit in enumerate(grid))
        if len(_sudoku(cells).outputs) == 1:
            return cells


TASKS = {
    "copy": SyntheticTask(lambda items: ListedAnswers([items]), _letters),
    "reverse": SyntheticTask(lambda items: ListedAnswers([items[::-1]]), _letters),
    "sort": SyntheticTask(lambda items: ListedAnswers([sorted(items)]), _letters),
    "shuffle": SyntheticTask(PermutedAnswers, _letters),
    "insert": _edit(added=1, removed=0, indexed=True),
    "remove": _edit(added=0, removed=1, indexed=True),
    "replace": _edit(added=1, removed=1, indexed=True),
    "insert-random": _edit(added=1, removed=0, indexed=False),
    "remove-random": _edit(added=0, removed=1, indexed=False),
    "replace-random": _edit(added=1, removed=1, indexed=False),
    "latin": SyntheticTask(_latin, lambda rng, size: _letters(rng, 4)),
    "sudoku": SyntheticTask(_sudoku, _random_sudoku),
}
SYMBOLS = (END, MASK, UNKNOWN, "=", _BLANK, *LETTERS, *_INDICES, *TASKS)  # in order of token id
IDS = {symbol: id for id, symbol in enumerate(SYMBOLS)}
