"""The choices of a plan, at a stated speed of the target."""

import json

import pytest

from outrider.platform.prompts import read_prompt_file
from outrider.tuning.denoiser.oracle import write_oracle
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.planning import drafter_training
from outrider.tuning.planning.budget import RequestLengths, fit_workload, typical_concurrency
from outrider.tuning.planning.known_drafters import known_drafter
from outrider.tuning.planning.plan import Planner
from outrider.tuning.planning.speed import TargetSpeed
from outrider.tuning.sweep.config import read_sweep
from outrider.tuning.sweep.run import open_decoder

SPEED = TargetSpeed(prefill_token_s=0.01, decode_token_s=0.1)


@pytest.fixture
def planner(tiny, tmp_path):
    """planner(gap_s, **decoder) plans for a log of 400 requests, with this time between their arrivals."""

    def make(gap_s=None, **decoder):
        rows = [{"prompt": f"say {n}", "max_tokens": 40} for n in range(400)]
        rows = [row | ({"timestamp": 1.7e9 + n * gap_s} if gap_s else {}) for n, row in enumerate(rows)]
        (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
        settings = {"prompts": str(log), "methods": ["plain"], "limit": 8}
        sample = read_sweep(None, settings, {"model": tiny()} | decoder)
        decoder = open_decoder(sample)
        jobs = [decoder.make_job(prompt, sample.params) for prompt in sample.search_prompts]
        return Planner(sample, read_prompt_file(log).prompts, jobs, decoder, {}, SPEED)

    return make


@pytest.mark.parametrize(
    ("seconds", "expected"), [(0, (2, 32)), (21, (5, 32)), (88.5, (8, 100)), (430, (20, 200)), (1e6, (128, 200))]
)
def test_replies_are_shortened_before_the_prompts_become_few(seconds, expected):
    assert fit_workload(SPEED, RequestLengths(100, 200), seconds + 0.01) == expected


def test_typical_concurrency_counts_the_requests_that_overlap():
    assert typical_concurrency(range(0, 1000, 10), request_s=4) == 1
    assert typical_concurrency(range(100), request_s=3.5) == 4
    assert typical_concurrency([hour * 3600 for hour in range(9) for _ in range(5)], request_s=1) == 3


def test_the_load_is_the_logs_unless_its_gaps_would_not_fit(planner):
    def load(gap_s):
        settings = planner(gap_s).plan(600, {}, may_train=False).settings
        return {key: settings[key] for key in settings.keys() & {"arrivals", "concurrency", "rate"}}

    assert (load(None), load(1), load(60)) == ({}, {"arrivals": "logged"}, {"concurrency": 1})
    limits = [planner(gap_s).plan(6000, {}, may_train=False).settings["limit"] for gap_s in (None, 1)]
    assert limits[1] < limits[0] / 2


def test_the_methods_suit_the_models_and_are_exact(planner, tiny, tmp_path):
    def methods(**decoder):
        names = planner(**decoder).plan(600, {}, may_train=False).settings["methods"]
        assert {MethodConfig(name).exactness for name in names} == {"exact"}
        return names

    assert methods() == ["auto", "suffix-decoding", "prompt-lookup"]
    assert "speculative" in (with_draft := methods(draft=tiny(blur=0.03))) and "saguaro" not in with_draft
    assert "saguaro" in methods(draft=tiny(blur=0.03), placement="ray", devices=2)
    assert "auto" not in methods(model=write_oracle(tmp_path / "oracle"))


def test_more_time_adds_decoder_settings_and_training(planner, tiny):
    short, long = (planner(draft=tiny(blur=0.03)).plan(seconds, {}, may_train=True) for seconds in (60, 72_000))
    assert "decoder" not in short.settings["space"] and not short.training_texts
    assert short.settings["sampling"] == {"max_tokens": 32} and "cut at 32 tokens" in short.notes[0]
    assert long.settings["space"]["decoder"] == {"quantization": {"draft": ["int8", "int5", "int4"]}}
    assert long.training_texts == 200 and "sampling" not in long.settings
    assert planner(draft=tiny(blur=0.03)).plan(60, {"max_kl": 0.02}, may_train=False).settings["methods"] == ["auto"]
    fixed = planner(draft=tiny(blur=0.03), quantization={"draft": "none"})
    assert "decoder" not in fixed.plan(36_000, {}, may_train=False).settings["space"]


def test_training_takes_no_prompt_of_the_holdout_however_often_it_was_logged(planner):
    made = planner()
    sweep = made.sample
    rows = made.rows[:20] + 30 * sweep.holdout_prompts
    texts = [prompt.text for prompt in drafter_training.training_prompts(sweep, rows, made.decoder, 1000)]
    assert len(set(texts)) == len(texts) >= 16
    assert {prompt.text for prompt in sweep.search_prompts} <= set(texts)
    assert not {prompt.text for prompt in sweep.holdout_prompts} & set(texts)


@pytest.mark.parametrize(
    ("model", "drafter"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("models/smollm2-360m-instruct-q8_0.gguf", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"),
        ("Qwen/Qwen3-32B-AWQ", "Qwen/Qwen3-0.6B"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
        ("Qwen/Qwen3.5-4B", None),
    ],
)
def test_a_drafter_is_known_by_the_models_name(model, drafter):
    assert known_drafter(model) == drafter
