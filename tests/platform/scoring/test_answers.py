import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from outrider.platform.scoring import answers, math_equal
from outrider.platform.scoring.answers import final_answer, group_by_answer, same_answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("3 boxes make $1,234.50.", "1,234.50"),
        ("$5 for one, and $12 (not $13) for all, so $12.", "12"),
        ("$3*$4=$12", "12"),
        ("so 10-5", "5"),
        ("it is -$5", "-5"),
        ("1,2,3", "3"),
        ("about .5", ".5"),
        ("She ate 3/4 of it.", "3/4"),
        ("2 and 2\n#### 4\nQuestion: and 3 more?", "4"),
        ("#### 1. Add them\nIt is 18.00", "18.00"),
        (r"Not \boxed{1} but \boxed{\frac{\sqrt{2}}{2}}, as step 3 shows.", r"\frac{\sqrt{2}}{2}"),
        (r"\boxed{\$1{,}200 \text{ dollars}}", "1,200"),
        (r"It is 7, so \boxed{", "7"),
        (r"So $x = 2\sqrt{3}$ is the value of $x$.", r"2\sqrt{3}"),
        ("\\[\n3 \\times 6 = 18\n\\]", "18"),
        (r"(3, \frac{\pi}{2})", r"(3, \frac{\pi}{2})"),
        (r"\pi", r"\pi"),
        ("2 of them fail, so the answer is (B).", "B"),
        (r"\boxed{\text{(B)}}", "B"),
        ("4 legs. The answer is A cat.", "4"),
        ("none", None),
    ],
)
def test_the_final_answer(text, answer):
    assert final_answer(text) == answer


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("1,234.50", "1234.5", True),
        ("-3/4", r"-\dfrac{6}{8}", True),
        ("1/3", "0.333333", True),
        ("1/3", "0.33", False),
        ("0.0000001", "0.0000002", False),
        ("12345678901234567890", "12345678901234567891", False),
        ("9" * 5000, "8" * 5000, False),
        ("B", "2", False),
        (None, None, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_plain_numbers_need_no_library(first, second, same, monkeypatch):
    monkeypatch.delattr(answers, "math_equal")
    assert same_answer(first, second) is same


def test_formulas_are_grouped_by_value_in_any_thread_and_a_tower_of_powers_hangs_nothing():
    replies = [
        r"\boxed{9^{9^{9^{9}}}}",
        r"\boxed{\frac{\sqrt{2}}{2}}",
        r"It is $(x+1)^2$.",
        r"so \(\frac{1}{\sqrt{2}}\)",
        r"\boxed{x^2 + 2x + 1}",
        r"\boxed{x^2 + 1}",
        "#### 8",
        "that is 2^3",
        r"\boxed{9^{9^{9^{9}}}}",
        r"\boxed{\frac{1}{0}}",
        r"\boxed{\nonsense{]}}",
    ]
    with ThreadPoolExecutor(1) as thread, pytest.MonkeyPatch.context() as patch:
        patch.setattr(answers, "_VOTE_SECONDS", 600)  # however busy this machine is
        groups = thread.submit(group_by_answer, replies).result(120)
    assert groups == [[0, 8], [1, 3], [2, 4], [5], [6, 7], [9], [10]]
    assert math_equal._compare("0.5", final_answer(replies[0])) is None  # it did run out of time


def test_a_vote_that_is_out_of_time_compares_only_text_and_numbers(monkeypatch):
    monkeypatch.setattr(answers, "_VOTE_SECONDS", 0)
    assert group_by_answer(["2^3", "8", "8.0", "2^3"]) == [[0, 3], [1, 2]]


@pytest.mark.parametrize(
    ("replies", "groups"),
    [
        (["I cannot say.", "I cannot say.", "", "", "It is 4."], [[4]]),
        (["", "", "", "Lyon", "Paris.", " paris"], [[3], [4, 5]]),
        (["", " "], [[0, 1]]),
    ],
)
def test_replies_with_no_answer_have_no_vote_unless_none_has_one(replies, groups):
    assert group_by_answer(replies) == groups


@pytest.mark.parametrize("unit", ["\\(", "$a", "1,", "1", "\\boxed{", "#### ", " ", "1\\text{"])
def test_a_long_reply_is_read_in_linear_time(unit):
    started = time.process_time()
    final_answer("#### 1" + unit * 50_000 + "x")
    assert time.process_time() - started < 5  # a quadratic search would take minutes
