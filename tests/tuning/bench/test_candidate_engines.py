"""Candidates keep their engines from turn to turn, share weights, and otherwise load as seldom as they can."""

import weakref
from dataclasses import replace

import pytest

from outrider import SamplingParams
from outrider.pipelines.decoder import Decoder
from outrider.platform.backends import loader
from outrider.platform.config import DecoderConfig
from outrider.platform.prompts import Prompt
from outrider.tuning.bench import candidate_engines, measure
from outrider.tuning.bench.run import run_bench
from outrider.tuning.bench.workload import Workload
from outrider.tuning.method_config import MethodConfig
from outrider.tuning.sweep.config import read_sweep
from outrider.tuning.sweep.decoder_cache import DecoderCache
from outrider.tuning.sweep.worker import SweepWorker
from tests.support.architectures import tiny_of
from tests.support.decoders import LETTERS, fixed_costs, worker_of

PARAMS = SamplingParams(max_tokens=20, logit_bias=LETTERS, ignore_eos=True)
PROMPTS = [Prompt(n, "", f"a shared system prompt. say {n % 3}") for n in range(8)]
PLAIN, SPECULATIVE = MethodConfig("plain"), MethodConfig("speculative")
LEARNERS = {name: MethodConfig(name) for name in ("plain", "suffix-decoding", "token-recycling", "speculative", "auto")}


@pytest.fixture
def loads(monkeypatch):
    """The role of each model whose weights have been read."""
    roles, real = [], loader.load_program
    monkeypatch.setattr(loader, "load_program", lambda *args: roles.append(args[1].role) or real(*args))
    return roles


def counts(outputs):
    return [(each.token_ids, each.target_passes, each.drafted, each.accepted, each.prefill_tokens) for each in outputs]


@pytest.mark.parametrize(
    ("case", "memory_share", "prompts_per_turn"), [(None, 0.5, 2), (None, 1e-6, 8), ("qwen3_5", 0.5, 2)]
)
def test_every_repeat_has_the_counts_of_one_unbroken_run(
    tiny, monkeypatch, loads, case, memory_share, prompts_per_turn
):
    monkeypatch.setattr(candidate_engines, "_MEMORY_SHARE", memory_share)
    seen, real = {}, measure.run_turns

    def recording(*args):
        for turn in real(*args):
            for name, outputs in turn.items():
                seen.setdefault(name, []).extend(outputs)
            yield turn

    monkeypatch.setattr("outrider.tuning.bench.schedule.run_turns", recording)
    config = DecoderConfig(tiny_of(tiny, case) if case else tiny(), draft=tiny(blur=0.05), threads=1)
    with fixed_costs(), Decoder(config) as decoder:
        workload = Workload.build(decoder, PROMPTS, PARAMS)
        result = run_bench(decoder, LEARNERS, workload, repeats=2)
        assert result.conditions["prompts_per_turn"] == prompts_per_turn
        assert loads == ["target", "draft"]
        for name, candidate in LEARNERS.items():
            unbroken = counts(measure.run_workload(decoder, candidate, workload))
            assert counts(seen[name]) == 2 * unbroken, name
            if name in ("suffix-decoding", "token-recycling", "auto") or not case:  # an empty engine does differ
                assert counts(measure.run_workload(decoder, candidate, workload[6:])) != unbroken[6:], name


def test_a_comparison_of_one_turn_leaves_out_prompts_when_its_time_is_up(tiny):
    with Decoder(DecoderConfig(tiny(), "plain", backend="torch", threads=1)) as decoder:
        workload = Workload.build(decoder, PROMPTS, replace(PARAMS, max_tokens=4))
        conditions = run_bench(decoder, {"plain": PLAIN}, workload, repeats=2, deadline=0).conditions
    assert [conditions[name] for name in ("prompts_per_turn", "unmeasured_prompts", "repeats")] == [2, 6, 1]


def test_decoders_that_differ_in_the_draft_share_the_target_until_the_last_closes(tiny, loads):
    decoders = DecoderCache(DecoderConfig(tiny(), "speculative", draft=tiny(blur=0.05), threads=1))
    for settings in ({}, {"draft": tiny(blur=0.1)}, {"quantization": {"target": "int8"}}):
        decoders.acquire(settings).start()
    assert loads == ["target", "draft", "draft", "target"]
    model = weakref.ref(worker_of(decoders.get({})).model)
    decoders.close_all_but([{"draft": tiny(blur=0.1)}])
    decoders.acquire({"prefill_chunk": 4}).start(method="plain")
    assert model() is None and len(loads) == 4
    decoders.close_all_but([])
    decoders.acquire({}).start(method="plain")
    assert loads[4:] == ["target"]


def test_a_sweep_loads_each_target_once_for_its_trials_its_divergences_and_its_finalists(sweep_file, tiny, loads):
    sweep, int8 = read_sweep(sweep_file(max_kl=9, repeats=2, methods=["speculative"])), {"target": "int8"}
    finalists = {
        "plain": sweep.plain,
        "int8": replace(SPECULATIVE, settings={"quantization": int8}),
        "other draft": replace(SPECULATIVE, settings={"quantization": int8, "draft": tiny(blur=0.2)}),
    }
    worker = SweepWorker(sweep)
    assert [worker.run_trial(finalists[name], {}).trial.error for name in ("int8", "other draft")] == [None, None]
    final = worker.evaluate_on_holdout(finalists).comparison
    assert final.conditions["prompts_per_turn"] < len(sweep.holdout_prompts) and not final.faults
    assert loads.count("target") == 2


def test_candidates_that_cannot_be_loaded_together_change_decoders_once_in_each_repeat(tiny, loads):
    config = DecoderConfig(tiny(), "plain", draft=tiny(blur=0.05), backend="torch", threads=1)
    decoders, small_chunks = DecoderCache(config), {"prefill_chunk": 4}
    candidates = {
        "plain": PLAIN,
        "a": replace(SPECULATIVE, settings=small_chunks),
        "b": SPECULATIVE,
        "c": replace(PLAIN, settings=small_chunks),
    }
    workload = Workload.build(decoders.get({}), PROMPTS[:4], replace(PARAMS, max_tokens=4))
    result = run_bench(
        decoders.get({}), candidates, workload, repeats=3, decoder_for=lambda own: decoders.acquire(own.settings)
    )
    assert [row.method for row in result.rows] == list(candidates) and not result.faults
    assert result.conditions["prompts_per_turn"] == len(workload)
    assert loads.count("target") == 1 + 3
