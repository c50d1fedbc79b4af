"""Reading a sweep file, and what is decided from it before any model runs."""

import gzip
import json

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from outrider import InputError
from outrider.pipelines.registry.method import all_methods
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.results.schema import Trial
from outrider.tuning.sweep.config import read_sweep
from outrider.tuning.sweep.holdout import select_top_trials
from outrider.tuning.sweep.objectives import Objectives
from outrider.tuning.sweep.space import fixed_configs, suggest
from tests.support.paths import ROOT

RECIPES = ROOT / "recipes"


def seeded_study():
    return optuna.create_study(sampler=optuna.samplers.RandomSampler(0))


def trial(number, method="lopa", options=None, breaches=(), **metrics):
    return Trial(number, "COMPLETE", method, options or {}, 1, metrics, "measured", 0, 0, breaches=list(breaches))


def test_flags_override_a_sweep_file(sweep_file):
    path = sweep_file(sampling={"max_tokens": 12, "temperature": 0.5}, space={"min_ngram": 4, "max_ngram": 6})
    sweep = read_sweep(path, {"trials": 9, "sampling": {"max_tokens": 7}}, {"threads": 2})
    assert (sweep.num_trials, sweep.params.max_tokens, sweep.params.temperature, sweep.decoder.threads) == (
        9,
        7,
        0.5,
        2,
    )


def test_naming_a_method_keeps_the_fixed_options(sweep_file, tiny):
    path = sweep_file(decoder={"model": tiny(), "options": {"block_size": 4}})
    assert read_sweep(path, {"methods": ["lopa"]}, {"method": "lopa"}).plain.options == {"block_size": 4}


def test_the_holdout_shares_no_prompt_with_the_search(sweep_file, tmp_path):
    rows = [{"prompt": f"say {index % 5}", "id": index, "temperature": index / 20} for index in range(20)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sweep = read_sweep(sweep_file(prompts="log.jsonl"))
    search, holdout = ([prompt.text for prompt in each] for each in (sweep.search_prompts, sweep.holdout_prompts))
    assert (len(search), len(holdout), len({*search, *holdout})) == (3, 2, 5)


def test_a_log_keeps_its_arrival_times_and_its_own_sampling(sweep_file, tmp_path):
    rows = [{"prompt": f"say {n % 900}", "timestamp": 1.7e9 + n, "temperature": 0.5} for n in reversed(range(10_000))]
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    sweep = read_sweep(sweep_file(prompts="log.jsonl.gz", arrivals="logged"))
    assert sweep.load.arrival_times(sweep.search_prompts + sweep.holdout_prompts) == list(range(128))
    assert sweep.search_prompts[0].params(sweep.params).temperature == 0.5
    with pytest.raises(InputError, match=r"line 1: there is no arrival time"):
        read_sweep(sweep_file(arrivals="logged"))


def test_space_overrides_the_declared_ranges(sweep_file):
    space = {"speculative": {"draft_length": [2, 4]}, "draft_length": {"low": 3, "high": 5}, "min_ngram": 2}
    found = read_sweep(sweep_file(space=space)).space
    assert found["speculative"] == {
        "draft_length": CategoricalDistribution([2, 4]),
        "min_confidence": FloatDistribution(0, 0.8),
    }
    assert found["prompt-lookup"]["draft_length"] == IntDistribution(3, 5)
    assert found["prompt-lookup"]["min_ngram"] == CategoricalDistribution([2])


def test_a_fixed_part_brings_its_own_ranges(sweep_file):
    space = read_sweep(sweep_file(methods=["fast-dllm"], space={"commit": "factor"})).space["fast-dllm"]
    assert "factor" in space and "threshold" not in space


def test_lists_and_mappings_can_be_values(sweep_file):
    [method_config] = fixed_configs(
        read_sweep(sweep_file(methods=["spd"], space={"spd": {"stage_layers": [1, 1]}})).space
    )
    assert method_config.options["stage_layers"] == [1, 1]
    splits = [{"target": 1.5, "draft": 0.5}, {"target": 1, "draft": 1}]
    sweep, study = read_sweep(sweep_file(space={"devices": splits})), seeded_study()
    assert {str(suggest(study.ask(), sweep.space).devices["draft"]) for _ in range(30)} == {"0.5", "1.0"}
    assert (sweep.decoder.placement, sweep.plain.devices) == ("ray", 1)


@pytest.mark.parametrize("method", all_methods(), ids=lambda method: method.name)
def test_every_methods_own_space_can_be_searched(sweep_file, method):
    space, study = read_sweep(sweep_file(methods=[method.name])).space, seeded_study()
    for _ in range(3):
        method.configure(suggest(study.ask(), space).options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"trails": 3}, r"line \d+: .*Did you mean 'trials'"),
        ({"sampling": {"max_tokens": 1}}, r"line \d+: .*at least 2"),
        ({"trials": 0}, "at least 1"),
        ({"methods": []}, "methods is empty"),
        ({"methods": ["gorgon"]}, r"line \d+: Unknown method"),
        ({"decoder": {"draft": "x"}}, "'model' is missing"),
        ({"sampling": {"max_token": 3}}, r"line \d+: .*Did you mean 'max_tokens'"),
        ({"space": {"nodes": [1]}}, r"line \d+: Unknown option or method"),
        ({"space": {"speculative": {"length": [1]}}}, r"line \d+: Unknown speculative option"),
        ({"space": {"draft_length": [0, 4]}}, r"line \d+: .*at least 1"),
        ({"space": {"draft_length": {"low": 5, "high": 2}}}, r"line \d+: .*lower number"),
        ({"objective": "token_per_s"}, r"line \d+: .*Did you mean 'tokens_per_s'"),
        ({"constraints": {"latency_p95": 1}}, r"line \d+: .*Did you mean 'latency_p95_ms'"),
        ({"objective": "score"}, "too few prompts have references"),
        ({"lm_eval": {"task": ["a"]}}, r"line \d+: .*Did you mean 'tasks'"),
        ({"rate": 0}, r"line \d+: rate must be at least"),
        ({"max_score_loss": 5}, "at most 1"),
        ({"scorer": "gone.py:grade"}, "gone.py does not exist"),
        ({"prompts": "gone.jsonl"}, "gone.jsonl"),
        ({"profile": "prompts.txt"}, "prompts.txt"),
    ],
)
def test_a_bad_sweep_file_names_its_fault(sweep_file, changes, message):
    with pytest.raises(InputError, match=message):
        read_sweep(sweep_file(**changes))


@pytest.mark.parametrize(
    "path", sorted({*RECIPES.glob("*.yaml")} - {RECIPES / "serve.yaml"}), ids=lambda path: path.name
)
def test_every_recipe_is_a_valid_sweep(path, sweep_file, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "1 + 1", "answer": "2"}\n{"prompt": "2 + 2", "answer": "4"}')
    sweep, study = read_sweep(path, {"prompts": str(tmp_path / "tasks.jsonl")}), seeded_study()
    for _ in range(20):
        method_config = suggest(study.ask(), sweep.space)
        assert method_config.apply_to(sweep.decoder).method in sweep.space and method_config.exactness


def test_constraints_are_floors_and_ceilings_and_the_front_meets_them():
    objectives = Objectives(["tokens_per_s", "ttft_p95_ms"], {"score": 0.5, "memory_gb": 2})
    assert objectives.violations({"score": 0.5, "memory_gb": 2}) == []
    assert objectives.violations({"score": 0.4}) == [
        "its score is 0.4, and must be at least 0.5",
        "its memory_gb is unknown, and must be at most 2",
    ]
    points = [(9, 1, 0.4), (5, 3, 1), (4, 4, 1), (3, 2, 1), (3, 2, 1)]
    metrics = [{"tokens_per_s": a, "ttft_p95_ms": b, "score": c, "memory_gb": 1} for a, b, c in points]
    trials = [trial(number, breaches=objectives.violations(each), **each) for number, each in enumerate(metrics)]
    assert [each.number for each in objectives.pareto_front(trials)] == [1, 3]


def test_finalists_share_a_canvas_and_a_lossy_method_gets_a_safer_finalist_too(sweep_file):
    def lossy(number, speed, loss, method="lopa", **options):
        breaches = ["too lossy"] * (loss > 0.01)
        return trial(number, method, {"block_size": 8} | options, breaches, tokens_per_s=speed, score_loss=loss)

    trials = [
        lossy(0, 9, 0.2, threshold=0.5),
        lossy(1, 8, 0.01, threshold=0.7),
        lossy(2, 7, 0.01, threshold=0.8),
        lossy(3, 6, 0, "fast-dllm", block_size=4),
        lossy(4, 5, 0, threshold=0.9),
    ]
    assert select_top_trials(trials, read_sweep(sweep_file())) == {
        "plain": MethodConfig("plain", {"block_size": 8}),
        "lopa": MethodConfig("lopa", trials[1].options),
        "lopa (safer)": MethodConfig("lopa", trials[4].options),
    }
