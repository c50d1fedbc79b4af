"""The paired test of two candidates, on seeded timings from a made-up machine whose speed drifts."""

import os
from dataclasses import replace
from itertools import pairwise
from unittest.mock import MagicMock

import numpy as np
import pytest

from outrider import SamplingParams
from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.platform.prompts import Prompt
from outrider.tuning.bench import machine_load, schedule
from outrider.tuning.bench.comparison import Comparison, reliability_notes, tied_with_winner
from outrider.tuning.bench.counts import complexity, find_same_work
from outrider.tuning.bench.measure import TimedOutput
from outrider.tuning.bench.paired import summarize_paired
from outrider.tuning.bench.run import run_bench
from outrider.tuning.bench.schedule import Schedule
from outrider.tuning.bench.statistics import paired_ratio, t_quantile
from outrider.tuning.bench.workload import LoadPattern, Workload
from outrider.tuning.method_config import MethodConfig
from tests.support.decoders import LETTERS

LOOKUP = MethodConfig("prompt-lookup")
TUNED = MethodConfig("prompt-lookup", {"max_ngram": 7})
CONFIGS = {"plain": MethodConfig("plain"), "default": LOOKUP, "tuned": TUNED}
TOKENS = 60


class Machine:
    """A clock whose speed follows a random walk. On a busy machine, other work also comes and goes."""

    def __init__(self, seed, busy=False, noise=0.02):
        self.rng, self.busy, self.noise = np.random.default_rng(seed), busy, noise
        self.now, self.drift, self.contended = 0.0, 0.0, False

    def take(self, work):
        self.drift += self.rng.normal(0, self.noise / 2)
        self.contended ^= self.busy and self.rng.random() < 0.15
        seconds = work * np.exp(self.drift + self.rng.normal(0, self.noise)) * (2.5 if self.contended else 1)
        self.now += seconds
        return seconds

    def runner(self, work, passes, drafted):
        def reply(prompt):
            seconds = self.take(work * (1 + prompt % 3))
            times = [seconds / 10, seconds]
            return TimedOutput([prompt] * TOKENS, TOKENS, seconds, 0, 0, passes, drafted, chunk_times_s=times)

        return lambda workload: [reply(ids[0]) for ids, _ in workload.jobs]


def workload_of(count, **load):
    jobs = [([index], SamplingParams()) for index in range(count)]
    return Workload([Prompt(index, "", "") for index in range(count)], jobs, SamplingParams(), LoadPattern(**load))


def compare(machine, default=(0.6, 20, 50), tuned=(0.6, 19, 60), prompts=8, objective="tokens_per_s", **stopping):
    """Each candidate is the work, the passes and the draft tokens of a reply."""
    candidates = {"plain": (1, TOKENS, 0), "default": default, "tuned": tuned}
    plan, workload = Schedule(**{"repeats": 2, "until_decided": True} | stopping), workload_of(prompts)

    def look(outputs, number):
        measured, turn = workload[: len(outputs["plain"][0])], plan.prompts_per_turn(workload)
        same = find_same_work(CONFIGS, outputs)
        rows, paired = summarize_paired(outputs, CONFIGS, same, measured, turn, None, [objective])
        return Comparison(rows, {}, {}, objective=objective, paired=replace(paired, looks=number))

    runners = {name: machine.runner(*values) for name, values in candidates.items()}
    outputs, looks = plan.run(runners, workload, lambda *so_far: look(*so_far).is_decided, MagicMock())
    return look(outputs, looks), outputs


@pytest.mark.parametrize(("rate", "degrees", "value"), [(0.05, 1, 12.706), (0.05, 7, 2.365), (0.001, 30, 3.646)])
def test_the_quantiles_are_students(rate, degrees, value):
    assert t_quantile(rate, degrees) == pytest.approx(value, abs=1e-3)


def test_for_small_noise_the_interval_is_that_of_a_paired_t_test():
    logs = np.array([0.001, -0.002, 0.003, 0.0, 0.002])
    first, second = np.ones((2, 5, 1, 2))
    first[:, 0, 1] = np.exp(logs)
    ratio = paired_ratio(first, second)
    assert (ratio.standard_error, ratio.degrees_of_freedom) == pytest.approx((logs.std(ddof=1) / 5**0.5, 4), rel=0.01)


@pytest.mark.parametrize("busy", [False, True])
def test_equal_candidates_are_rarely_called_different_and_intervals_cover_the_drift(busy):
    results = [compare(Machine(seed, busy, noise=0.05))[0] for seed in range(40)]
    pairs = (("default", "tuned"), ("tuned", "default"))
    assert sum(any(each.paired.beats(*pair, "tokens_per_s") for pair in pairs) for each in results) <= 2
    intervals = [each.rows[1].speedup_interval for each in results]
    assert sum(low < 1 / 0.6 < high for low, high in intervals) >= 34  # 38 are expected
    # The noise is enough to mislead a choice by the measured speed alone.
    assert sum(each.rows[2].speedup > each.rows[1].speedup for each in results) >= 10


def test_a_clear_winner_stops_the_comparison_and_a_close_one_takes_more_repeats():
    clear, outputs = compare(Machine(0), tuned=(0.4, 19, 60))
    assert (clear.winner.method, tied_with_winner(clear), len(outputs["plain"])) == ("tuned", [], 2)
    close = [compare(Machine(seed, noise=0.04), tuned=(0.56, 19, 60)) for seed in range(10)]
    assert sum(each.winner.method == "tuned" for each, _ in close) >= 9
    assert sum(len(outputs["plain"]) > 2 for _, outputs in close) >= 3


def test_a_tie_goes_to_the_simpler_candidate():
    result, _ = compare(Machine(0, noise=0), tuned=(0.595, 19, 60))
    assert (result.winner.method, [row.method for row in tied_with_winner(result)]) == ("default", ["tuned"])
    quantized = replace(LOOKUP, settings={"quantization": {"target": "int8"}})
    in_order = [CONFIGS["plain"], LOOKUP, TUNED, replace(LOOKUP, devices=2), quantized]
    assert all(complexity(a) < complexity(b) for a, b in pairwise(in_order))


def test_candidates_that_did_the_same_work_are_one_whatever_the_clock_says():
    result, _ = compare(Machine(0), tuned=(0.4, 20, 50))
    _, default, tuned = result.rows
    assert result.winner is default and replace(tuned, method="default") == default and not tied_with_winner(result)
    assert "tuned made the same passes as default" in reliability_notes(result)[0]


def test_the_counts_rank_candidates_of_one_method():
    assert compare(Machine(0), tuned=(0.6, 18, 50))[0].winner.method == "tuned"
    assert compare(Machine(0), tuned=(0.45, 22, 50))[0].winner.method == "default"


def test_a_speedup_that_the_passes_do_not_allow_wins_nothing():
    result, _ = compare(Machine(0), default=(1.3, 48, 50), tuned=(0.57, 47, 60))
    assert result.rows[2].speedup > 1.6 and result.winner.method == "plain"
    assert "tuned is unreliable: its passes allow a speed-up of at most 1.28x" in reliability_notes(result)[0]


def test_a_latency_objective_is_tested_and_needs_enough_requests():
    def winner(prompts, work):
        return compare(Machine(0), tuned=(work, 19, 60), prompts=prompts, objective="latency_p95_ms")[0]

    assert (winner(20, 0.4).winner.method, winner(20, 0.6).winner.method) == ("tuned", "default")
    few = winner(8, 0.4)
    assert few.winner.method == "plain" and "too few requests for latency_p95_ms" in reliability_notes(few)[0]
    assert set(few.rows[0].latency_ms) >= {"ttft_p50_ms", "latency_p95_ms"} and "ttft_p90_ms" not in few.rows[0].metrics


@pytest.mark.parametrize(("deadline", "repeats", "prompts"), [(0, 1, 2), (30, 1, 6), (120, 3, 8)])
def test_a_comparison_ends_by_its_deadline(monkeypatch, deadline, repeats, prompts):
    machine = Machine(0, noise=0)
    monkeypatch.setattr(schedule, "time", MagicMock(monotonic=lambda: machine.now))
    _, outputs = compare(machine, deadline=deadline, tuned=(0.5, 47, 40))  # implausible, so never decided
    assert {(len(runs), len(runs[-1])) for runs in outputs.values()} == {(repeats, prompts)}
    assert machine.now <= deadline or prompts == 2


@pytest.mark.parametrize(("deadline", "prompts"), [(0, 2), (25, 4), (45, 8), (None, 8)])
def test_a_repeat_of_one_turn_takes_only_the_prompts_that_fit_before_the_deadline(monkeypatch, deadline, prompts):
    machine = Machine(0, noise=0)
    monkeypatch.setattr(schedule, "time", MagicMock(monotonic=lambda: machine.now))
    plan = Schedule(2, deadline=deadline, one_turn=True)
    assert plan.prompts_in_time(machine.runner(1, TOKENS, 0), workload_of(8), num_runners=3) == prompts


@pytest.mark.parametrize(
    ("repeats", "load", "prompts"),
    [(2, {}, 16), (8, {}, 64), (2, {"concurrency": 8}, 32), (2, {"concurrency": 32}, 64), (2, {"rate": 1}, 64)],
)
def test_turns_keep_the_load(repeats, load, prompts):
    assert Schedule(repeats).prompts_per_turn(workload_of(64, **load)) == prompts


def test_a_real_decoder_entered_twice_is_one_candidate(tiny):
    configs = {
        "plain": MethodConfig("plain"),
        "tuned": replace(LOOKUP, options={"draft_length": 63}),
        "default": LOOKUP,
    }
    configs["again"] = LOOKUP
    with Decoder(DecoderConfig(tiny(), threads=1)) as decoder:
        params = SamplingParams(max_tokens=24, logit_bias=LETTERS, ignore_eos=True)
        workload = Workload.build(decoder, [Prompt(n, "", f"say {n}") for n in range(4)], params)
        result = run_bench(decoder, configs, workload, repeats=2)
    assert result.paired.same_work == {"again": "default"} and result.winner.method != "again"
    assert result.rows[1].drafted != result.rows[2].drafted == result.rows[3].drafted
    assert (result.conditions["prompts_per_turn"], len(result.requests)) == (1, 4 * 4 * 2)


@pytest.mark.parametrize(("in_process", "others_s", "share"), [(True, 0, 0), (True, 1, 0.5), (False, 1, 0.5)])
def test_the_load_of_other_programs_is_measured(monkeypatch, tmp_path, in_process, others_s, share):
    clock = MagicMock(now=0.0, own=0.0)

    def advance(seconds, own=0.0):
        """Cores 0 and 1 are ours. Core 2, which is always busy, is not."""
        clock.now, clock.own = clock.now + seconds, clock.own + own
        ticks = [round(os.sysconf("SC_CLK_TCK") * each) for each in (clock.own, others_s * clock.now, clock.now)]
        (tmp_path / "stat").write_text("".join(f"cpu{i} {n} 0 0 9 9 0 0 0 0 0\n" for i, n in enumerate(ticks)))

    advance(0)
    times = MagicMock(monotonic=lambda: clock.now, process_time=lambda: clock.own * in_process, sleep=advance)
    monkeypatch.setattr(machine_load, "time", times)
    monkeypatch.setattr(machine_load, "_STAT", tmp_path / "stat")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    load = machine_load.MachineLoad(in_process)
    assert load.share is None
    for _ in range(6):
        with load.turn():
            advance(1, own=1)
    assert load.share == share
