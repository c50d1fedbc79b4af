"""Which trials become finalists, and the place of the method that runs today among them."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import yaml

from outrider import InputError
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.results import files
from outrider.tuning.results.schema import Trial
from outrider.tuning.sweep import run
from outrider.tuning.sweep.config import read_sweep
from outrider.tuning.sweep.holdout import comparison_arguments, named_finalists, select_top_trials


def auto_trial(number, speed, tokens_per_pass=2.0, **options):
    figures = {"tokens_per_s": speed, "tokens_per_pass": tokens_per_pass, "gflops_per_reply": 5.0, "agreement": 1.0}
    return Trial(number, "COMPLETE", "auto", options, 1, figures, "measured", 0, 0)


def test_of_trials_that_did_the_same_work_only_the_simplest_is_a_finalist(sweep_file):
    sweep = read_sweep(sweep_file(methods=["auto"]))
    trials = [auto_trial(0, 16.7), auto_trial(1, 19, max_nodes=62), auto_trial(2, 15, 1.5, max_nodes=4)]
    finalists = select_top_trials(trials, sweep)
    assert [config.options for config in finalists.values()] == [{}, {}, {"max_nodes": 4}]
    assert comparison_arguments(finalists, sweep)["current"] == "auto"
    trials[1] = replace(trials[1], settings={"kv_cache_dtype": "int8"})  # the same passes, at another price
    assert select_top_trials(trials, sweep)["auto"].options == {"max_nodes": 62}


@pytest.mark.parametrize(
    ("changes", "name", "may_win"),
    [
        ({"methods": ["auto"]}, "auto (untuned)", True),
        ({"methods": ["speculative"]}, "auto (untuned)", False),
        ({"current": {"method": "prompt-lookup", "options": {"max_ngram": 7}}}, "prompt-lookup (current)", True),
        ({"current": {"method": "plain"}}, "plain", True),
    ],
)
def test_what_runs_today_is_always_a_finalist(sweep_file, changes, name, may_win):
    sweep = read_sweep(sweep_file(**changes))
    finalists = select_top_trials([auto_trial(0, 19, max_nodes=4)], sweep)
    assert finalists[name] == MethodConfig(**changes.get("current", {"method": "auto"}))
    arguments = comparison_arguments(finalists, sweep)
    assert (arguments["current"], arguments["current_may_win"]) == (name, may_win)


def test_a_trial_that_is_what_runs_today_is_named_untuned(sweep_file):
    changes = [{"quantization": {"target": "int8"}}, {}, {"model": "/a/q4.gguf"}, {"model": "/b/q4.gguf"}]
    trials = [replace(auto_trial(n, 60 - n), settings=settings) for n, settings in enumerate(changes)]
    sweep = read_sweep(sweep_file(methods=["auto"]))
    finalists = named_finalists(trials, sweep)
    qualifiers = ["int8 target", "untuned", "q4.gguf", "model=/b/q4.gguf"]
    assert list(finalists) == ["plain", *(f"auto ({each})" for each in qualifiers)]
    assert comparison_arguments(finalists, sweep)["current"] == "auto (untuned)"


def test_a_wrong_current_method_is_refused_at_once(sweep_file):
    with pytest.raises(InputError, match="Did you mean 'max_nodes'"):
        read_sweep(sweep_file(current={"options": {"max_node": 4}}))


def test_the_method_of_the_users_decoder_file_is_the_current_one(cli, sweep_file, tmp_path, monkeypatch):
    current = {"method": "prompt-lookup", "options": {"max_ngram": 7}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(current))
    monkeypatch.setattr(run, "run_sweep", run_sweep := Mock(side_effect=InputError("Not run.")))
    cli("tune", sweep_file(), "--config", tmp_path / "mine.yaml", "--out", tmp_path / "out")
    assert vars(run_sweep.call_args.args[0].settings.current) == current


def test_untuned_auto_is_measured_but_cannot_win_a_sweep_of_other_methods(tune, tmp_path):
    results = tune(methods=["prompt-lookup"], trials=1)
    final, names = results.final, ["plain", "prompt-lookup", "auto (untuned)"]
    assert [[row.method for row in results.by_concurrency[level]] for level in (1, 2)] == [names] * 2
    assert final.conditions["current"] == final.reference == final.rows[-1].method == "auto (untuned)"
    assert final.rows[-1].speedup and final.rows[-1] not in final.leaders
    assert files.read_results(tmp_path / "out").final.paired == final.paired
