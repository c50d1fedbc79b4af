"""Arithmetic word problems of a few steps, which small models sometimes solve."""

import random
import zlib
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Literal, NamedTuple

from outrider.platform.prompts import Prompt

ProblemSplit = Literal["train", "tune", "test"]

SEPARATOR = "\n"
_SPLITS = ("train",) * 5 + ("tune", "test", "test")
_LARGEST, _CHANGES = 15, range(2, 7)
# The running totals of the worked examples. They take the signs in every order, since a small model copies a pattern.
_SHOWN = ([9, 3, 7], [3, 5, 11], [6, 11, 7, 9], [14, 9, 6], [4, 10, 8])

_PEOPLE = {"he": "Tom Ben Sam Max Leo Jack Omar Ivan", "she": "Ann Mia Sara Lily Emma Nina Amy Rosa"}
_THINGS = "apples pens books coins cards eggs shells stamps cookies marbles stickers balls"
_OPENINGS = ("{name} has {n} {things}.", "{name} starts with {n} {things}.", "{name} owns {n} {things}.")
_EVENTS = {
    "+": ("buys {n} more", "finds {n} more", "gets {n} more", "wins {n} more"),
    "-": ("loses {n}", "sells {n}", "gives away {n}", "gives back {n}"),
}
_QUESTIONS = ("How many now?", "How many has {they} now?", "How many in the end?")


class WordProblem(NamedTuple):
    """A question and its worked solution."""

    question: str
    solution: str  # each event with its equation on a line, and then `####` and the answer


def problems(split: ProblemSplit, count: int, seed: int = 0) -> list[WordProblem]:
    """A calculation belongs to one split, whatever its wording or the seed. A longer list begins with any shorter."""
    return list(islice(_endless(split, random.Random(f"{split} {seed}")), count))


def word_problems(split: ProblemSplit, count: int, seed: int = 0) -> list[Prompt]:
    """The problems as chats that all begin with the same worked examples, which set the format and are cached once."""
    rng = random.Random(0)
    shown = [
        {"role": role, "content": content}
        for totals in _SHOWN
        for role, content in zip(("user", "assistant"), _worded(totals, rng), strict=True)
    ]
    return [
        Prompt(id, f"Word problem {id}", messages=[*shown, {"role": "user", "content": question}], reference=solution)
        for id, (question, solution) in enumerate(problems(split, count, seed))
    ]


def _endless(split: ProblemSplit, rng: random.Random) -> Iterator[WordProblem]:
    while True:
        totals = [rng.randint(2, _LARGEST)]
        for _ in range(rng.choice((2, 2, 3))):
            totals.append(rng.choice([n for n in range(1, _LARGEST + 1) if abs(n - totals[-1]) in _CHANGES]))
        if totals not in _SHOWN and _SPLITS[zlib.crc32(bytes(totals)) % len(_SPLITS)] == split:
            yield _worded(totals, rng)


def _worded(totals: list[int], rng: random.Random) -> WordProblem:
    they = rng.choice(list(_PEOPLE))
    words = {"they": they, "name": rng.choice(_PEOPLE[they].split()), "things": rng.choice(_THINGS.split())}
    sentences, lines = [rng.choice(_OPENINGS).format(n=totals[0], **words)], []
    for before, after in pairwise(totals):
        sign, n = "+" if after > before else "-", abs(after - before)
        sentences.append(f"{they.title()} {rng.choice(_EVENTS[sign]).format(n=n)}.")
        lines.append(f"{sentences[-1]} {before} {sign} {n} = {after}")
    question = " ".join([*sentences, rng.choice(_QUESTIONS).format(**words)])
    return WordProblem(question, SEPARATOR.join([*lines, f"#### {totals[-1]}"]))
