"""Sweeps over decoder settings: drafters, engine settings and, with `max_kl`, the target's precision."""

import json
from collections import Counter
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch
import yaml

from outrider import LLM, InputError, SamplingParams
from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.replay import cache
from outrider.tuning.replay.profile import measure_profile
from outrider.tuning.results import files
from outrider.tuning.sweep import decoder_cache, run
from outrider.tuning.sweep.config import read_sweep
from outrider.tuning.sweep.decoder_space import without_ineffective_settings
from outrider.tuning.sweep.space import DRAFT, choices_of
from outrider.tuning.sweep.worker import SweepWorker
from tests.support.decoders import LETTERS
from tests.support.gguf_files import write_gguf
from tests.support.spd import random_spd_module

REPETITIVE = {"max_tokens": 24, "logit_bias": LETTERS, "ignore_eos": True}
CHAIN = {"draft_length": 4, "min_confidence": 0}
INT8, INT5, INT4 = ({"quantization": {"target": each}} for each in ("int8", "int5", "int4"))
BY_PASSES = {"methods": ["speculative"], "objective": "tokens_per_pass", "sampling": REPETITIVE, "repeats": 1}


def checked(path):
    sweep = read_sweep(path)
    return sweep.for_model(run.open_decoder(sweep))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"space": {"decoder": {"kv_cache_dtype": ["auto", "int8"]}}}, r"line \d+.*kv_cache_dtype changes.*max_kl"),
        ({"space": {"decoder": {"quantization": {"target": ["int8"]}}}}, "quantization.target changes.*max_kl"),
        ({"space": {"decoder": {"quantization": [{"target": "int8"}]}}}, "quantization.target changes.*max_kl"),
        ({"space": {"decoder": {"dtype": "float16"}}}, "dtype changes the target model's text"),
        ({"quantized": ["a.gguf"]}, "Quantised files change.*max_kl"),
        ({"space": {"decoder": {"model": ["a"]}}, "max_kl": 1}, "model cannot be searched.*`quantized`"),
        ({"space": {"decoder": {"drafts": ["a"]}}}, "Unknown decoder setting 'drafts'.*draft"),
        ({"space": {"decoder": ["draft"]}}, "must map decoder settings"),
        ({"space": {"decoder": {"prefill_chunk": [0]}}}, "prefill_chunk must be at least 1"),
        ({"space": {"decoder": {"quantization": {"draft": ["int3"]}}}}, "int8, int5, int4"),
        ({"space": {"decoder": {"threads": [1, 2]}}}, "reserves the decoder's 1 thread"),
        ({"space": {"decoder": {"devices": [1]}, "devices": [2]}}, "twice"),
        ({"space": {"decoder": {"draft_vocabulary": [99]}}, "profile": "p"}, "cannot predict.*draft_vocabulary"),
        ({"max_kl": 0.1, "profile": "p"}, "cannot predict the effect of max_kl"),
        ({"max_kl": 0.1, "engine": "vllm"}, "only draft. Drop max_kl"),
        ({"max_kl": 0.1, "space": {"devices": [1, 2]}}, "has no GPU"),
        ({"constraints": {"mean_kl": 0.1}}, "give max_kl"),
    ],
)
def test_a_space_that_cannot_work_is_refused_with_its_cause(sweep_file, changes, message):
    with pytest.raises(InputError, match=message):
        read_sweep(sweep_file(**changes))


def test_each_method_gets_the_drafts_that_it_can_use(sweep_file, tiny, tmp_path):
    module, model = str(random_spd_module(tmp_path, tiny())), tiny(blur=0.03)
    settings = {"decoder": {"model": tiny()}, "space": {"decoder": {"draft": [module, model]}}}
    space = checked(sweep_file(methods=["speculative", "spd", "prompt-lookup"], **settings)).space
    drafts = {method: choices_of(options[DRAFT]) for method, options in space.items() if DRAFT in options}
    assert drafts == {"speculative": [model], "speculative-pipeline-decoding": [module, model]}
    with pytest.raises(InputError, match="No method of this sweep can use the draft"):
        checked(sweep_file(methods=["speculative"], **settings))


def test_a_quantized_file_must_be_of_the_same_model(sweep_file, tiny):
    with pytest.raises(InputError, match="is not a copy of"):
        checked(sweep_file(max_kl=1, quantized=[tiny(num_hidden_layers=1)]))


def test_settings_that_make_no_difference_are_dropped():
    decoder = DecoderConfig("model", draft="small", prefill_chunk=64)
    drafting = {"draft": "other", "draft_vocabulary": 9, "quantization": {"draft": "int4"}}

    def kept(method, settings, concurrency=8):
        return without_ineffective_settings(MethodConfig(method, settings=settings), decoder, concurrency).settings

    assert kept("speculative", drafting | {"prefill_chunk": 64}) == drafting
    assert kept("prompt-lookup", drafting) == kept("auto", {"draft": "small", "max_batch": 8}) == {}
    assert kept("auto", drafting | {"draft": None}) == {"draft": None}
    assert kept("auto", {"max_batch": 4}) == {"max_batch": 4}
    assert kept("auto", {"max_batch": 256}, concurrency=128) == {"max_batch": 128}


def test_another_model_does_not_inherit_a_revision():
    decoder = DecoderConfig("model", draft="small", revision="a", draft_revision="b", quantization={"draft": "int4"})
    applied = MethodConfig("auto", settings={"draft": "other"} | INT8).apply_to(decoder)
    assert (applied.revision, applied.draft_revision) == ("a", None)
    assert applied.quantization == {"draft": "int4", "target": "int8"}


def test_the_better_drafter_wins_and_the_sweep_resumes(tune, tiny, tmp_path):
    poor, good = tiny(seed=5), tiny(blur=0.01)
    settings = BY_PASSES | {"decoder": {"model": tiny(), "threads": 1}}
    space = CHAIN | {"decoder": {"draft": [poor, good]}}
    assert [trial.settings for trial in tune(space=space, trials=1, **settings).trials] == [{"draft": poor}]
    results = tune(space=space, **settings)
    assert [trial.settings["draft"] for trial in results.trials] == [poor, good]
    assert yaml.safe_load((tmp_path / "out" / "best.yaml").read_text())["draft"] == good
    assert all(row.identical == 1 and row.mean_kl is None for row in results.final.rows)
    assert not results.final.conditions["stand_ins"]
    assert files.read_results(tmp_path / "out").trials == results.trials
    stored = pq.read_table(tmp_path / "out" / "trials.parquet")["settings"].to_pylist()
    assert list(map(json.loads, stored)) == [{"draft": poor}, {"draft": good}]


def test_a_searched_draft_that_has_changed_is_not_resumed(sweep_file, tiny, tmp_path):
    def fingerprint(**weights):
        (link := tmp_path / "draft").unlink(missing_ok=True)
        link.symlink_to(tiny(**weights))
        sweep = checked(sweep_file(space={"decoder": {"draft": ["draft"]}}))
        own = run.sweep_fingerprint(sweep, run.open_decoder(sweep))
        return [value for key, value in own.items() if key.startswith("the identity of")]

    assert fingerprint(blur=0.01) == fingerprint(blur=0.01) != fingerprint(seed=5)


def test_a_replay_uses_the_recordings_and_times_of_its_own_settings(sweep_file, tiny, monkeypatch):
    choices = [{}, {"draft": tiny(seed=5)}, {"draft_vocabulary": 20}, {"prefill_chunk": 4}, INT4]
    profiles = []
    monkeypatch.setattr(cache, "measure_profile", lambda *args: profiles.append(measure_profile(*args)) or profiles[-1])

    def trials(replay):
        worker = SweepWorker(read_sweep(sweep_file(max_kl=9, replay=replay, sampling=REPETITIVE)))
        found = [worker.run_trial(MethodConfig("speculative", CHAIN, settings=each), {}).trial for each in choices]
        assert {(trial.error, trial.basis) for trial in found} == {(None, "replayed" if replay else "measured")}
        return [[trial.figures[name] for name in ("tokens_per_pass", "agreement", "identical")] for trial in found]

    replayed = trials(True)
    assert replayed == trials(False) and len({passes for passes, _, _ in replayed}) == 4
    assert replayed[-1][1] < 1 == replayed[-1][2]  # int4's text is its own, and speculation keeps it
    own, other_draft, trimmed, int4 = (profile.prices for profile in profiles)
    assert own["target"] is other_draft["target"] is trimmed["target"] and "int4" in int4["target"].description
    assert "a head of" in trimmed["draft"].description


def test_max_batch_makes_requests_wait_and_a_small_cache_fails(sweep_file):
    worker = SweepWorker(read_sweep(sweep_file(concurrency=3, sampling=REPETITIVE)))
    wide, narrow, small = (
        worker.run_trial(MethodConfig("plain", settings=each), {}).trial
        for each in ({}, {"max_batch": 1}, {"cache_tokens": 30})
    )
    assert narrow.figures["ttft_p95_ms"] > 3 * wide.figures["ttft_p95_ms"]  # on the simulated clock
    assert narrow.figures["memory_gb"] < wide.figures["memory_gb"]
    assert "cannot hold the longest request" in small.error


def test_a_profile_is_refused_for_other_settings(sweep_file, tiny):
    config = DecoderConfig(tiny(), "plain", threads=1)
    with Decoder(config) as decoder:
        profile = measure_profile(decoder)
    profile.check(Decoder(replace(config, prefill_chunk=8)))
    with pytest.raises(InputError, match=r"timed with quantization: unset, and the sweep has quantization: .*int8"):
        profile.check(Decoder(replace(config, **INT8)))


def test_max_kl_lets_a_changed_model_win_only_within_the_limit(tune, tiny, tmp_path):
    model = tiny(dtype=torch.bfloat16)
    write_gguf(tiny(), tmp_path / "small.gguf", ggml_type="Q8_0")
    settings = {"decoder": {"model": model, "threads": 1}, "methods": ["prompt-lookup"], "objective": "memory_gb"}
    settings |= {"sampling": REPETITIVE, "quantized": ["small.gguf"], "repeats": 1}

    free = tune("free", max_kl=9, trials=5, **settings)
    assert [trial.settings for trial in free.trials] == [{}, INT8, INT5, INT4, {"model": str(tmp_path / "small.gguf")}]
    unchanged, int8, int5, int4, gguf = (trial.figures.get("mean_kl") for trial in free.trials)
    assert unchanged is None and 0 < max(int8, gguf) < int4 / 10 and int8 < int5 < int4 / 2
    winner = free.final.winner
    assert free.best["quantization"] == {"target": "int4"} and not free.final.faults
    assert (winner.mean_kl, winner.identical) == (int4, 1) and winner.agreement < 1 and winner.changed_top_tokens > 0
    assert {row.mean_kl for row in free.final.rows} == {None, int8, int5, int4, gguf}
    assert "# The winner changes the model" in (tmp_path / "free" / "best.yaml").read_text()
    with LLM.from_config(tmp_path / "free" / "best.yaml") as best, LLM(model, method="plain", **INT4) as plain:
        replies = [llm.generate(["say a"], SamplingParams(**REPETITIVE))[0].token_ids for llm in (best, plain)]
    assert replies[0] == replies[1]

    strict = tune(
        "strict", max_kl=int4 / 2, trials=12, space={"decoder": {"kv_cache_dtype": ["auto", "int8"]}}, **settings
    )
    [refused] = (trial for trial in strict.trials if INT4.items() <= trial.settings.items())
    assert "its mean_kl is" in refused.breaches[0] and len(strict.trials) == 12
    assert 0 < strict.final.winner.mean_kl < int4 / 2


def test_a_finalist_over_max_kl_cannot_win(sweep_file):
    sweep = read_sweep(sweep_file(max_kl=1e-9, objective="memory_gb", repeats=1))
    final = SweepWorker(sweep).evaluate_on_holdout({"plain": sweep.plain, "int4": replace(sweep.plain, settings=INT4)})
    plain, int4 = final.comparison.rows
    assert int4.memory_gb < plain.memory_gb and "its mean_kl is" in final.comparison.faults["int4"]
    assert not final.best.quantization


@pytest.mark.parametrize(("backend", "loaded"), [("c", [False, True, True]), ("torch", [False, False, True])])
def test_only_a_few_decoders_stay_loaded(tiny, monkeypatch, backend, loaded):
    monkeypatch.setattr(decoder_cache, "_MAX_LOADED", 2)
    decoders, opened = decoder_cache.DecoderCache(DecoderConfig(tiny(), "plain", backend=backend, threads=1)), []
    for chunk in (1, 2, 3):
        opened.append(decoders.acquire({"prefill_chunk": chunk}))
        opened[-1].start()
    assert [bool(decoder.executor.workers) for decoder in opened] == loaded
    assert decoders.acquire({"prefill_chunk": 3, "max_batch": 2}) is opened[-1]


def test_equal_trials_gives_each_method_the_same_number_while_it_has_points(tune):
    settings = {"methods": ["speculative", "prompt-lookup", "plain"], "equal_trials": True, "repeats": 1}
    tune(trials=4, **settings)
    counts = Counter(trial.method for trial in tune(trials=17, **settings).trials)
    assert counts == {"speculative": 8, "prompt-lookup": 8, "plain": 1}
