"""A reply's final answer, and whether two answers are the same. Only formulas go to math-verify."""

import re
import time
from collections.abc import Sequence
from fractions import Fraction

from outrider.platform.scoring.math_equal import math_equal

_MAX_FORMULA = 500  # characters in a formula. Longer ones are compared as text
_VOTE_SECONDS = 10.0  # of comparing formulas for one vote, after which the rest are compared as text

_NUMBER = r"(?<![\d.])(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?"
_FRACTION = r"(-?)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}"
_RATIONAL = re.compile(rf"({_NUMBER})(?:/(\d+))?|{_FRACTION}")
_MARKED = re.compile(rf"####[ \t]*\$?({_NUMBER}(?:/\d+)?)\.?\s*$", re.MULTILINE)  # alone, or it is a Markdown heading
_MENTION = re.compile(
    rf"\\[(\[](?P<bracketed>.{{1,{_MAX_FORMULA}}}?)\\[)\]]"
    rf"|\$\$(?P<displayed>[^$]{{1,{_MAX_FORMULA}}})\$\$"
    rf"|\$(?![\s$])(?P<inline>[^$\n]{{1,{_MAX_FORMULA}}})(?<![\s(])\$(?![\d.]?\d)"  # and not from one price to the next
    r"|(?i:answer(?: is|:))[ :*(]{1,8}(?P<choice>[A-J]|(?i:yes|no|true|false))(?= ?(?:[).,*\n]|$))"
    rf"|(?P<bare>{_FRACTION}|{_NUMBER}(?:/\d+|(?:\^\d+)+)?)",
    re.DOTALL,
)
_DECORATION = re.compile(r"\\?\$|(?<!\\)\\[,!; ]|(?<=\d) ?\\text\{[a-z ]+\}$")  # currency, spacing and a unit
_PROSE = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{2}|\n|\\[(\[]|\\boxed|\$")  # a word, or what sets a formula apart


def marked_answer(text: str) -> str | None:
    """The number that `####` marks, as in GSM8K, or else what is in the last `\\boxed{}`."""
    marked = _MARKED.search(text)
    return _tidy(marked[1] if marked else _boxed(text))


def final_answer(text: str) -> str | None:
    """The marked answer, or else the last number, formula or stated choice, as in "The answer is (B)"."""
    if marked := marked_answer(text):
        return marked
    if re.search(r"[\\^]", text) and not _PROSE.search(text.strip()):
        return _result(text)  # it is all one formula, as a data set's reference may be
    for found in reversed(list(_MENTION.finditer(text))):
        if found["choice"]:
            return found["choice"].upper()
        if re.search(r"[\d\\]", mention := found[found.lastgroup or 0]):  # and not just the name of a variable
            return _result(mention)
    return None


def same_answer(expected: str | None, found: str | None, formulas: bool = True) -> bool:
    """Whether two final answers are equal. Without `formulas`, they are compared only as text and as plain numbers."""
    if expected is None or found is None:
        return False
    if expected == found or max(len(expected), len(found)) > _MAX_FORMULA:
        return expected == found
    first, second = _value(expected), _value(found)
    if first is not None and second is not None:
        return first == second or (_recurs(first) != _recurs(second) and round(first, 6) == round(second, 6))
    return formulas and not (expected.isalpha() or found.isalpha()) and math_equal(expected, found)


def group_by_answer(replies: Sequence[str]) -> list[list[int]]:
    """Groups the replies' indices by final answer, earliest first. A reply with no answer is in no group.

    If no reply has an answer, they are grouped by their words, ignoring case and punctuation, so a group always exists.
    """
    answers = {index: answer for index, reply in enumerate(replies) if (answer := final_answer(reply))}
    groups: dict[str, list[int]] = {}
    deadline = time.monotonic() + _VOTE_SECONDS
    for index, answer in answers.items():
        equals = (known for known in groups if same_answer(known, answer, time.monotonic() < deadline))
        groups.setdefault(answer if answer in groups else next(equals, answer), []).append(index)
    return list(groups.values()) or _group_by_words(replies)


def _group_by_words(replies: Sequence[str]) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for index, reply in enumerate(replies):
        groups.setdefault(" ".join(re.findall(r"\w+", reply.casefold())), []).append(index)
    return [group for words, group in groups.items() if words or len(groups) == 1]


def _boxed(text: str) -> str:
    """The contents of the last `\\boxed{}`. They are empty if there is no box, or if it is not closed."""
    _, opened, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", rest if opened else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()]
    return ""


def _result(formula: str) -> str | None:
    return _tidy(re.split(r"(?<![<>!])=", formula)[-1])


def _tidy(answer: str) -> str | None:
    answer = _DECORATION.sub("", " ".join(answer.replace("{,}", ",").split()).rstrip(". "))
    answer = re.sub(r"^\\text(?:bf)?\{\(?([^{}()]*)\)?\}$", r"\1", answer.strip())
    return (answer.upper() if answer.isalpha() else answer) or None


def _value(answer: str) -> Fraction | None:
    if not (found := _RATIONAL.fullmatch(answer)):
        return None
    number, divisor, sign, top, bottom = found.groups()
    above, below = Fraction((number or top).replace(",", "")), int(divisor or bottom or 1)
    return (-above if sign else above) / below if below else None


def _recurs(value: Fraction) -> bool:
    """Whether the value is a recurring decimal, which can be written only rounded."""
    return pow(10, _MAX_FORMULA, value.denominator) != 0
