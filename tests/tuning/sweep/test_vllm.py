"""Restricting a sweep to what vLLM can run, and writing its `speculative_config`."""

import copy
import logging

import pytest
from optuna import create_study
from optuna.samplers import RandomSampler

from outrider.pipelines.registry.method import find_method
from outrider.platform.core.errors import InputError
from outrider.tuning.sweep.space import search_space, suggest
from outrider.tuning.sweep.vllm import restrict_space, speculative_config

VLLM_METHODS = ["speculative", "prompt-lookup", "suffix-decoding"]


def test_every_point_of_a_restricted_space_has_a_config():
    methods, space = restrict_space([], {})
    assert methods == VLLM_METHODS
    ranges, study = search_space(list(map(find_method, methods)), space), create_study(sampler=RandomSampler(0))
    method_configs = [suggest(study.ask(), ranges) for _ in range(40)]
    configs = [
        speculative_config(method_config.method, method_config.options, "small") for method_config in method_configs
    ]
    assert {config["method"] for config in configs} == {"draft_model", "ngram", "suffix"}
    assert len({config["num_speculative_tokens"] for config in configs}) > 5


def test_other_methods_go_with_their_ranges(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("outrider"), "propagate", True)
    saguaro_option = min(find_method("ssd").describe_options().keys() - find_method("speculative").describe_options())
    space = {"draft_length": [2, 4], saguaro_option: 1, "saguaro": {"draft_length": 3}, "speculative": {}, "typo": 1}
    before = copy.deepcopy(space)
    with caplog.at_level(logging.INFO, "outrider"):
        methods, restricted = restrict_space(["ssd", "plain", "speculative", "lopa"], space)
    assert methods == ["plain", "speculative"] and space == before
    assert restricted == {"draft_length": [2, 4], "speculative": {"min_confidence": 0.0}, "typo": 1}
    assert "saguaro, lopa" in caplog.text


@pytest.mark.parametrize(
    ("methods", "space", "message"),
    [
        (["pearl", "plain"], {}, "nothing to tune"),
        (["speculativ"], {}, "Did you mean 'speculative'"),
        ([], {"min_confidence": 0.4}, "speculative with min_confidence"),
        ([], {"min_confidence": {"low": 0, "high": 0.5}}, "min_confidence"),
        ([], {"suffix-decoding": {"tree": [False, True]}}, "set it to false"),
        ([], {"max_spec_factor": 1.0}, "set it to 256"),
    ],
)
def test_what_vllm_cannot_search_is_refused(methods, space, message):
    with pytest.raises(InputError, match=message):
        restrict_space(methods, space)


def test_values_that_vllm_can_match_are_kept():
    space = {"tree": True, "suffix-decoding": {"tree": [False], "corpus_tokens": 0}}
    _, restricted = restrict_space(["suffix-decoding"], space)
    assert restricted["suffix-decoding"] == {
        "corpus_tokens": 0,
        "tree": False,
        "max_spec_factor": 256,
        "max_spec_offset": 0,
        "min_token_prob": 0,
    }


def test_configs_use_the_keys_of_vllm():
    assert speculative_config("plain", {}, "small") is None
    assert speculative_config("speculative", {"draft_length": 7}, "small") == {
        "method": "draft_model",
        "model": "small",
        "num_speculative_tokens": 7,
    }
    assert speculative_config("prompt-lookup", {"min_ngram": 2}, "small") == {
        "method": "ngram",
        "num_speculative_tokens": 5,
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 3,  # our default, which is not vLLM's
    }
    options = {"draft_length": 8, "max_match": 16, "min_token_prob": 0, "corpus_tokens": 0}
    assert speculative_config("suffix-decoding", options, None) == {
        "method": "suffix",
        "num_speculative_tokens": 8,
        "suffix_decoding_max_tree_depth": 16,
        "suffix_decoding_corpus_tokens": 0,
    }


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [("pearl", {}, "cannot run pearl"), ("suffix-decoding", {"tree": True}, "tree"), ("speculative", {}, "--draft")],
)
def test_no_config_is_written_for_what_vllm_would_do_otherwise(method, options, message):
    with pytest.raises(InputError, match=message):
        speculative_config(method, options, None)
