"""Summary rows from timed outputs, and the order in which runners take turns."""

from dataclasses import replace

import pytest

from outrider import OutriderError, SamplingParams
from outrider.dashboards.terminal import show_rows
from outrider.tuning.bench.measure import TimedOutput, run_interleaved
from outrider.tuning.bench.quality import agreement
from outrider.tuning.bench.summary import summarize
from outrider.tuning.bench.workload import Workload


def reply(ids, seconds, passes=None):
    return TimedOutput(ids, len(ids) - 1, seconds, prefill_tokens=10, prefill_s=2, target_passes=passes or len(ids))


def test_rates_are_pooled_and_compared_prompt_by_prompt():
    plain = [[reply([1, 2, 3], 2), reply([4, 5, 6, 7, 8], 4)]]
    other = [[reply([1, 2, 3], 0.5, passes=2), reply([4, 5, 6, 7, 9], 2.5, passes=2)]]
    row = summarize({"plain": plain, "other": other}, ["a", "b"])[1]
    assert (row.tokens_per_s, row.speedup, row.tokens_per_pass, row.identical) == (2, 2, 2, 0.5)
    assert row.prefill_tokens_per_s == 5


def test_a_speedup_needs_three_prompts_for_a_category_and_two_pairs_for_an_interval():
    plain = [[reply([1, 2], 2)] * 4] * 2
    other = [[reply([1, 2], seconds) for seconds in run] for run in ((1, 1.1, 0.9, 4), (1.1, 0.9, 1, 4))]
    row = summarize({"plain": plain, "other": other}, list("aaab"), turn=1)[1]
    assert row.speedup_by_category == {"a": pytest.approx(2), "b": None}
    low, high = row.interval_by_category["a"]
    assert low < 2 < high and row.interval_by_category["b"] is None
    assert summarize({"plain": plain[:1], "other": other[:1]})[1].speedup_interval is None


def test_a_failure_is_counted_and_improves_nothing():
    plain = [[reply([1, 2], 1), reply([3, 4], 100)]]
    row = summarize({"plain": plain, "other": [[reply([1, 2], 1), OutriderError("lost")]]})[1]
    assert (row.failed, row.identical, row.speedup) == (1, 0.5, 1)


def test_replies_of_one_token_have_no_speed():
    rows = summarize({"plain": [[reply([1], 0)]], "other": [[reply([1], 0)]]})
    assert [(row.tokens_per_s, row.speedup, row.speedup_interval) for row in rows] == [(None, None, None)] * 2


def test_a_loop_is_flagged():
    assert summarize({"plain": 3 * [[reply([1, 2, 3] * 20, 1), reply(list(range(60)), 1)]]})[0].looping == 1


def test_runners_warm_up_and_then_take_turns():
    calls = []

    def runner(name):
        return lambda workload: (
            calls.append((name, [ids[0] for ids, _ in workload.jobs])) or [reply(ids, 1) for ids, _ in workload.jobs]
        )

    workload = Workload([None] * 3, [([i], SamplingParams()) for i in range(3)], SamplingParams())
    replies = run_interleaved({name: runner(name) for name in "ab"}, workload, turn=2)
    assert calls == [("a", [0]), ("b", [0]), ("a", [0, 1]), ("b", [0, 1]), ("b", [2]), ("a", [2])]
    assert [each.token_ids for each in replies["b"][0]] == [[0], [1], [2]]


def test_the_terminal_flags_a_method_that_loops_where_plain_does_not(capsys):
    show_rows(summarize({"plain": [[reply(list(range(60)), 1)]], "lossy": [[reply([1, 2, 3] * 20, 1)]]}))
    assert "mostly repeat themselves, which inflates draft acceptance: 1 of lossy's." in capsys.readouterr().out


@pytest.mark.parametrize(("ids", "text", "identical", "agreed"), [([7], "abcd", 1, 1), ([1, 2], "abcx", 0, 0.75)])
def test_a_servers_reply_is_compared_as_text(ids, text, identical, agreed):
    plain = [[replace(reply([1, 2], 1), text="abcd")]]
    served = [[replace(reply(ids, 1), text=text, reported_tokens=2)]]
    assert summarize({"plain": plain, "endpoint": served})[1].identical == identical
    assert agreement(served, plain, [0]) == agreed
