"""The answers that open a report and the terminal's output, and the serve command."""

import shlex
from dataclasses import replace
from statistics import fmean

import pytest

from outrider.dashboards.answers import speedup_interval
from outrider.dashboards.commands import serve_command
from outrider.dashboards.recommendation import recommend
from outrider.platform.config import DecoderConfig
from outrider.tuning.bench.paired import PairedMeasurements
from outrider.tuning.results.schema import Ceiling
from tests.support import results as fake
from tests.support.results import row


@pytest.fixture
def served_config(cli, monkeypatch):
    """Runs a serve command up to the start of Ray, and returns the decoder config that it would serve."""
    served = []
    monkeypatch.setattr(
        "outrider.serve.deployment.standalone.run_standalone", lambda settings, *_: served.append(settings)
    )

    def run(line):
        code, _, error = cli(*shlex.split(line)[1:], "--port", 0)
        assert code == 0, error
        return served.pop().models[0].decoder

    return run


def test_a_benchs_command_serves_the_recommended_decoder(tiny, served_config):
    options = {"candidates": [2, 1]}
    config = DecoderConfig(
        tiny(), "multi-candidate-sd", tiny(seed=1), options, quantization={"draft": "none"}, threads=1
    )
    command = serve_command(replace(fake.bench(), best=config.values()), None)
    assert command.first_step is None and served_config(command.line) == config


def test_a_sweeps_command_runs_from_any_folder(tiny, served_config, tmp_path, monkeypatch):
    config = DecoderConfig(tiny(), "plain", max_batch=3)
    config.write(tmp_path / "my results/best.yaml")
    results = fake.sweep(best=config.values())
    monkeypatch.chdir(tmp_path)
    command = serve_command(results, "my results")
    monkeypatch.chdir("/")
    assert served_config(command.line) == config
    assert serve_command(results, "s3://bucket/run").first_step == "First download s3://bucket/run/best.yaml."


def test_a_quantised_copy_is_served_under_the_name_that_clients_send():
    results = fake.sweep(best={"model": "copy.gguf"})
    assert "--name" not in serve_command(results, "out").line
    results.final.conditions["settings"] = {results.final.winner.method: {"model": "copy.gguf"}}
    assert serve_command(results, "out").line.endswith(f"--name {results.final.conditions['models']['target']['name']}")


def loads(*levels):
    """A level is a concurrency, and the tokens/s and mean latency of plain and then of `a`. Replies have 64 tokens."""
    return {
        level: [
            row(name, tokens_per_s=speed, seconds_per_reply=seconds, latency_ms={"latency_p95_ms": 1500 * seconds})
            for name, (speed, seconds) in zip(("plain", "a"), both, strict=True)
        ]
        for level, *both in levels
    }


LOADS = loads((1, (32, 2), (64, 1)), (2, (48, 2.7), (96, 1.4)), (4, (56, 4.6), (128, 2)), (8, (60, 8.5), (160, 3.2)))


@pytest.mark.parametrize(
    ("constraints", "words"),
    [
        ({}, ["at least 2.5 requests/s within a mean latency of 4 s", "concurrency of 8", "about 0.75 requests/s"]),
        (
            {"latency_p95_ms": 3000},
            ["about 2 requests/s within a p95 latency of 3 s", "estimated", "about 0.5 requests/s"],
        ),
        ({"latency_p95_ms": 900}, ["No measured concurrency was shown to stay within a p95 latency of 900 ms."]),
        ({"ttft_p99_ms": 900}, ["No measured concurrency"]),
    ],
)
def test_capacity_is_the_highest_rate_within_the_latency_limit(constraints, words):
    final = fake.comparison([row("plain"), row("a", 2)])
    answer = recommend(fake.sweep(final=final, by_concurrency=LOADS, constraints=constraints)).answers["Capacity"]
    assert [each for each in words if each not in answer] == []


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (3, "With today, which runs today, it holds at least 1 requests/s."),
        (9, "With today, which runs today, no measured concurrency was shown to stay within that limit."),
        (None, "With plain decoding it holds about 0.75 requests/s."),
    ],
)
def test_capacity_is_compared_with_what_runs_today(seconds, words):
    final = fake.comparison([row("plain"), row("a", 2), row("today", 1.5)])
    final.conditions["current"] = "today"
    today = [row("today", tokens_per_s=64, seconds_per_reply=seconds)] if seconds else []
    results = fake.sweep(final=final, by_concurrency={n: rows + today for n, rows in LOADS.items()}, constraints={})
    assert recommend(results).answers["Capacity"].endswith(words)


@pytest.mark.parametrize(
    ("max_tokens", "score", "constraints", "is_shown"),
    [
        (64, 0.0, {}, False),
        ({"prompts_by_value": {"8": 1, "64": 7}}, 0.0, {}, False),
        ({"min": 8, "max": 64}, 0.0, {}, False),
        (65, 0.0, {}, True),
        (64, 0.9, {}, True),
        (64, 0.0, {"score": 0}, True),
    ],
)
def test_no_score_is_shown_for_replies_that_were_cut(max_tokens, score, constraints, is_shown):
    changed = row("a", 2, mean_kl=0.001, changed_top_tokens=0.0, score=score)
    final = fake.comparison([row("plain", score=score), changed])
    final.conditions["sampling"]["max_tokens"] = max_tokens  # every reply has 64 tokens
    found = recommend(fake.sweep(final=final, constraints=constraints))
    assert ("The score goes" in found.answers["Text"]) == ("score" in [tile.name for tile in found.tiles]) == is_shown
    assert ("100% of plain decoding's replies were cut" in found.answers.get("Score", "")) != is_shown


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "Unchanged: every reply is identical"),
        ({"identical": 0.5, "score": 0.6}, "lossy, so it can change a reply. 50% of the replies are identical"),
        ({"identical": 0.5, "mean_kl": 0.012, "changed_top_tokens": 0.04}, "and its top token differs at 4.0% of"),
        ({"mean_kl": 0.001, "changed_top_tokens": 0.0}, "The model is changed"),
    ],
)
def test_the_change_in_the_text_is_stated(changes, words):
    assert words in recommend(fake.bench([row("plain"), row("a", 2, **changes)])).answers["Text"]


def against_today(*seconds):
    """Plain takes 12 s a turn, `auto` runs today and takes 8 s, and `tuned` takes these seconds in successive turns."""
    times = {"auto": [8] * len(seconds), "plain": [12] * len(seconds), "tuned": seconds}
    totals = {name: {"tokens_per_s": [[[100, each]] for each in own]} for name, own in times.items()}
    means = {name: fmean(times[name]) for name in ("plain", "auto", "tuned")}
    rows = [row(name, 12 / mean, seconds_per_reply=mean) for name, mean in means.items()]
    final = fake.comparison(rows, paired=PairedMeasurements(totals, list(times)))
    final.conditions["current"] = "auto"
    return recommend(fake.sweep(final=final))


def test_the_gain_is_against_what_runs_today():
    found = against_today(3.9, 4.1, 4, 4, 3.9, 4.1)
    assert found.headline == "Use tuned" and found.tiles[0] == ("2.00x", "speed-up over today", "95%: 1.95 to 2.05")
    assert found.answers["Gain"].startswith("Against auto, which runs today: 2.00x the speed")
    assert "mean latency from 8 s to 4 s" in found.answers["Gain"]
    assert found.answers["Confidence"].startswith("The speed-up over auto has a 95% interval of 1.95x to 2.05x.")


def test_the_interval_against_today_covers_the_choice_of_prompts():
    """The clock has no noise, but the gain is 1x on two prompts and 4x on two others."""
    totals = {"plain": [12] * 4, "auto": [8] * 4, "tuned": [8, 2, 8, 2]}
    totals = {name: {"tokens_per_s": [[[100, each] for each in own]] * 2} for name, own in totals.items()}
    rows = [row("plain"), row("auto", 1.5), row("tuned", 2.4)]
    final = fake.comparison(rows, paired=PairedMeasurements(totals, list(totals)))
    low, high = speedup_interval(final, rows[2], rows[1])
    assert low < 1 and high > 2


def test_a_gain_within_the_noise_keeps_what_runs_today():
    found = against_today(5, 10, 6, 9, 7, 8)
    assert found.headline == "Keep auto, which runs today"
    assert "wins a tie because it runs today. The gap to tuned is within the noise" in found.answers["Confidence"]


def test_the_ceiling_is_labelled_as_replayed():
    answer = recommend(fake.sweep(ceiling=Ceiling(5.04, 15))).answers["Ceiling"]
    assert "would reach 5.0x" in answer and "replayed" in answer and answer.endswith("speculative reaches 2.10x.")


def test_the_terminal_opens_with_what_to_serve_and_keeps_details_for_verbose(cli, tiny):
    flags = ["bench", "--model", tiny(), "--methods", "plain", "--max-tokens", 4, "--limit", 2]
    short, full = cli(*flags)[1], cli(*flags, "--verbose")[1]
    assert short.split("\n\n")[:2] == ["Keep plain decoding", f"    outrider serve --model {tiny()} --method plain"]
    assert [(detail in short, detail in full) for detail in ("GFLOPs", "first token")] == [(False, True)] * 2
