"""The diffusion loop against literal, uncached readings of the papers' loops, and across devices."""

import pickle

import numpy as np
import pytest

from outrider import LLM
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.diffusion.canvas import Canvas, Proposals
from outrider.pipelines.diffusion.parts import PARTS
from outrider.pipelines.registry.method import all_methods
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from tests.support.decoders import assert_nothing_held, decoder, params, replies, run, total
from tests.support.denoisers import MASK_ID, random_filter
from tests.support.diffusion import (
    FAMILIES,
    LOW_THRESHOLD,
    PROMPTS,
    ReferenceDenoiser,
    decoded_tokens,
    model,
    on_devices,
)
from tests.support.faults import FaultyPlacement, streamed

model = model
METHODS = [method.name for method in all_methods() if method.family == "diffusion"]


@pytest.mark.parametrize("family", FAMILIES)
def test_plain_the_threshold_rule_and_lopa_are_the_literal_loops(model, family):
    name, ranking = model(family), {"confidence": "probability", "finish_threshold": 0}
    for method, options, threshold, branches in [
        ("plain", {"block_size": 4}, 2, 1),
        ("fast-dllm", LOW_THRESHOLD | {"cache": "exact"}, 0.08, 1),
        ("lopa", LOW_THRESHOLD | ranking | {"branches": 1}, 0.08, 1),
        ("lopa", LOW_THRESHOLD | ranking | {"branches": 3}, 0.08, 3),
    ]:
        assert decoded_tokens(name, method, options) == [
            ReferenceDenoiser(name, p).lopa(threshold, branches) for p in PROMPTS
        ], options


@pytest.mark.parametrize("family", ["sdar", "fast-dllm-v2"])
@pytest.mark.parametrize(("add", "act"), [(0.1, 0.95), (0, 0.5), (1, 1)])
def test_d2f_is_the_literal_loop(model, family, add, act):
    found = decoded_tokens(model(family), "d2f", LOW_THRESHOLD | {"add_threshold": add, "act_threshold": act})
    assert found == [ReferenceDenoiser(model(family), prompt).d2f(0.08, add, act) for prompt in PROMPTS]
    assert (found == decoded_tokens(model(family), "fast-dllm", LOW_THRESHOLD | {"cache": "exact"})) == (add == 1)


@pytest.mark.parametrize(
    ("family", "kind"), [("llada", "prefix"), ("llada", "dual"), ("dream", "dual"), ("fast-dllm-v2", "sub-block")]
)
def test_an_approximate_cache_is_exact_with_one_layer_and_computes_less(model, family, kind):
    options = {"block_size": 8, "threshold": 0.08, "blocks": "sub-blocks", "sub_block_size": 4}

    def both(name):
        return [run(decoder("fast-dllm", name, options=options | {"cache": own}), PROMPTS) for own in (kind, "none")]

    cached, uncached = both(model(family, num_hidden_layers=1))
    assert total(cached, "positions") < 0.8 * total(uncached, "positions")
    assert replies(cached) == replies(uncached)
    cached, uncached = both(model(family))
    assert total(cached, "positions") < 0.8 * total(uncached, "positions")
    assert replies(cached) != replies(uncached), "with two layers, the cache is stale"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_self_speculation_gives_plains_tokens_in_fewer_rounds(model, family, temperature):
    plain, speculated = (
        run(decoder(method, model(family), options={"block_size": 8}), PROMPTS, temperature=temperature, n=4)
        for method in ("plain", "dllm-self-speculative")
    )
    assert replies(speculated) == replies(plain)
    assert total(plain, "target_passes") == total(plain, "filled") == total(plain, "branches")
    assert total(speculated, "target_passes") < total(plain, "target_passes")


@pytest.mark.parametrize(
    ("family", "method", "options"),
    [
        ("dream", "lopa", {}),
        ("llada", "lopa", {"cache": "dual"}),
        ("sdar", "lopa", {"sync": "winner"}),
        ("fast-dllm-v2", "lopa", {"blocks": "pipelined"}),
        ("fast-dllm-v2", "lopa", {"blocks": "pipelined", "branches": 1}),
        ("fast-dllm-v2", "lopa", {"blocks": "pipelined", "sync": "winner"}),
        ("fast-dllm-v2", "lopa", {"blocks": "sub-blocks", "sub_block_size": 3, "cache": "sub-block"}),
        *(
            (family, "d2f", {"spread": way, "act_threshold": 0.2})
            for family in FAMILIES[2:]
            for way in ("synchronous", "stale")
        ),
    ],
    ids=str,
)
def test_any_number_of_devices_gives_the_same_tokens(model, family, method, options):
    options, results = LOW_THRESHOLD | {"threshold": 0.2} | options, []
    for devices in (1, 2, 4):
        made, clock = on_devices(model(family), method, options, devices)
        outputs = run(made, PROMPTS, temperature=0.3)
        results.append((replies(outputs), total(outputs, "target_passes")))
        assert made.num_devices == devices and (devices == 1) == all("fenced" not in call for call, _ in clock.calls)
    assert results[0] == results[1] == results[2]


def test_the_ways_of_keeping_caches_in_step_differ(model):
    name, options, eager = model("sdar"), LOW_THRESHOLD | {"threshold": 0.2}, {"add_threshold": 0, "act_threshold": 0}
    assert decoded_tokens(name, "d2f", options | eager | {"spread": "stale"}) != decoded_tokens(
        name, "d2f", options | eager
    )
    assert decoded_tokens(name, "lopa", options | {"sync": "winner"}) != decoded_tokens(name, "lopa", options)
    sequential = options | {"add_threshold": 1}
    assert decoded_tokens(name, "d2f", sequential | {"spread": "stale"}) == decoded_tokens(name, "d2f", sequential)


def test_lopa_calls_each_device_once_a_round_and_little_comes_back(model, monkeypatch):
    made, clock = on_devices(model("sdar"), "lopa", {"block_size": 64, "branches": 8}, 2)
    made.start()
    replica, sizes = made.executor.workers["denoiser 1"].handle.worker.rpc_target, []
    denoise = replica.denoise
    monkeypatch.setattr(replica, "denoise", lambda share: sizes.append(len(pickle.dumps(own := denoise(share)))) or own)
    clock.calls.clear()
    [output] = run(made, PROMPTS[:1], max_tokens=100)
    assert 10 < sum("fenced" in call for call, _ in clock.calls) <= output.stats.target_passes
    assert 1000 < max(sizes) < 4096


@pytest.mark.parametrize("lost", [("denoiser 1", 1, "denoise", 6), ("target", 1, "advance", 4)])
def test_a_lost_denoiser_is_replaced_and_the_reply_is_the_same(model, lost):
    options, jobs = (
        LOW_THRESHOLD | {"blocks": "pipelined", "sync": "winner"},
        [(p, params(temperature=0.5)) for p in PROMPTS],
    )
    expected, placement = decoder("lopa", model("sdar"), options=options).outputs(jobs), FaultyPlacement(lost)
    outputs = streamed(placement.decoder(model("sdar"), "lopa", options=options, devices=2), jobs)
    assert replies(outputs) == replies(expected) and placement.dismissed == 1
    assert total(outputs, "target_passes") == total(expected, "target_passes")


@pytest.mark.parametrize("method", ["plain", *METHODS])
def test_a_reply_is_whole_and_depends_on_its_own_request_alone(model, tiny, method, tmp_path):
    name = model("fast-dllm-v2" if method in ("d2f", "fast-dllm-v2") else "dream")
    jobs = [
        (prompt, params(seed=seed, temperature=seed % 2, max_tokens=[1, 13, 21][seed % 3], logit_bias={MASK_ID: 50.0}))
        for seed, prompt in enumerate(PROMPTS * 2)
    ]
    needed = {"dingo": {"regex": "[a-z ]+"}, "learn2pd": {"filter": random_filter(tmp_path, 6)}}
    options = {"block_size": 6} | needed.get(method, {})
    draft = tiny() if method == "apd" else None
    made = decoder(method, name, draft, options)
    alone = [made.outputs([job])[0] for job in jobs]
    for output, (_, own) in zip(alone, jobs, strict=True):
        assert len(output.token_ids) == own.max_tokens and MASK_ID not in output.token_ids
        assert output.stats.target_passes <= output.stats.filled
    branching = ("lopa", "dllm-self-speculative", "explore-then-exploit")  # each holds several canvases at once
    made = decoder(method, name, draft, options, cache_tokens=140 if method in branching else 64)
    pieces = list(made.stream(jobs))
    for index, output in enumerate(alone):
        assert [id for own, piece in pieces if own == index for id in piece.token_ids] == output.token_ids
    assert any(piece.output.stats.preemptions for _, piece in pieces if piece.output)
    assert_nothing_held(made)


@pytest.mark.parametrize("family", ["llada", "sdar"])
def test_a_reply_ends_at_its_first_end_token_or_stop_string(model, family):
    made = decoder("fast-dllm", model(family), options=LOW_THRESHOLD)
    sampling = {"temperature": 1, "logit_bias": {64: 8.0, 65: 8.0, 256: 6.0}}
    for whole, output in zip(*(run(made, PROMPTS, ignore_eos=i, **sampling) for i in (True, False)), strict=True):
        assert output.token_ids == whole.token_ids[: [*whole.token_ids, 256].index(256) + 1]
    for whole, output in zip(run(made, PROMPTS, **sampling), run(made, PROMPTS, stop="ab", **sampling), strict=True):
        assert (output.text, output.finish_reason) == (whole.text.partition("ab")[0], "stop")


def test_under_block_attention_max_tokens_only_cuts_the_reply(model):
    whole = decoded_tokens(model("sdar"), "plain", {})
    assert decoded_tokens(model("sdar"), "plain", {}, max_tokens=9) == [own[:9] for own in whole]


@pytest.mark.parametrize(
    ("method", "never", "soon", "rounds"),
    [
        ("prophet", dict.fromkeys(["early_gap", "middle_gap", "late_gap"], 99), {"middle_gap": 0}, 9),
        ("sched", {"high_gap": 99, "low_gap": 99, "max_change": 1}, {"high_gap": 0, "low_gap": 0}, 2),
        ("sched", {"high_gap": 0, "low_gap": 0, "max_change": 1, "patience": 99}, {"patience": 3}, 5),
        ("sched", {"high_gap": 0, "low_gap": 0, "max_change": 1, "min_progress": 1}, {"min_progress": 0.5}, 13),
    ],
)
def test_early_stops_fill_everything_when_their_condition_holds(model, method, never, soon, rounds):
    assert decoded_tokens(model(), method, never | {"block_size": 4}) == decoded_tokens(
        model(), "plain", {"block_size": 4}
    )
    outputs = run(decoder(method, model(), options=never | soon | {"block_size": 4}), PROMPTS)
    assert [output.stats.target_passes for output in outputs] == [rounds] * 3


@pytest.mark.parametrize(("schedule", "middle"), [("linear", 6.25), ("cosine", 6.768), ("exponential", 4.339)])
def test_scheds_required_gaps(schedule, middle):
    stop = PARTS["early_stop"]["sched"](schedule=schedule)
    assert [stop.required_gap(0), stop.required_gap(0.25)] == pytest.approx([7.5, middle], abs=1e-3)


def test_the_factor_rule_takes_the_largest_safe_number():
    def chosen(*probabilities):
        at = np.arange(len(probabilities))
        proposals = Proposals(at, at, np.log(probabilities)[:, None])
        return PARTS["commit"]["factor"]()(Canvas(at, at >= 0), proposals, proposals.probability).tolist()

    assert chosen(0.7, 0.99, 0.9, 0.6) == [False, True, True, False]
    assert chosen(0.9, 0.9, 0.74) == [True, True, False]  # the authors' code takes the last, when it alone fails
    assert chosen(0.4) == [False]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_masked_language_model_fills_the_masks_of_its_prompt(model, family):
    prompt = [65, MASK_ID, 66, MASK_ID, MASK_ID, 67] * 50
    with LLM(model(family), method="fast-dllm", options={"cache": "none", "threshold": 0}) as llm:
        [output] = llm.generate([prompt], params(max_tokens=4))
        with pytest.raises(InputError, match="prompt has none"):
            llm.generate("no mask here")
        with pytest.raises(InputError, match="would cut the prompt"):
            llm.generate([prompt], params(stop="A"))
    assert [new for old, new in zip(prompt, output.token_ids, strict=True) if old != MASK_ID] == [65, 66, 67] * 50
    assert MASK_ID not in output.token_ids
    assert (output.finish_reason, output.stats.filled, output.stats.target_passes) == ("stop", 150, 1)


@pytest.mark.parametrize(
    ("family", "method", "options", "message"),
    [
        ("llada", "speculative", {}, "is a diffusion model, so speculative"),
        ("llada", "fast-dllm", {"early_stop": "sched"}, "early_stop=sched cannot be combined with cache=dual"),
        ("sdar", "prophet", {}, "early_stop=prophet needs full attention"),
        ("llada", "fast-dllm-v2", {}, "cache=sub-block needs block attention"),
        ("sdar", "d2f", {"cache": "dual"}, "blocks=pipelined cannot be combined with cache=dual"),
        ("sdar", "lopa", {"blocks": "pipelined", "spread": "stale"}, "with branching=lookahead"),
        ("llada", "dllm-self-speculative", {"early_stop": "prophet"}, "with early_stop=prophet"),
        ("llada", "fast-dllm", {"commit": "factor", "threshold": 0.5}, "Unknown fast-dllm option 'threshold'"),
        ("sdar", "lopa", {"sync": "winner", "full_window": False}, "needs full_window"),
        ("llada", "lopa", {"cache": "duel"}, "Did you mean 'dual'"),
        ("llada", "plain", {"mask_id": 9999}, "mask_id is 9999"),
        ("a2d", "plain", {}, "does not say how it attends"),
        ("bert", "fast-dllm", {"cache": "prefix"}, "has no cache"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_loads(model, family, method, options, message):
    with pytest.raises(InputError, match=message):
        Decoder(DecoderConfig(model(family), method, options=options))


def test_what_is_only_for_the_other_kind_of_model_is_refused(model, tiny):
    with pytest.raises(InputError, match="not a diffusion model, so lopa"):
        LLM(tiny(), method="lopa")
    with pytest.raises(InputError, match="block_size is an option for diffusion models"):
        LLM(tiny(), method="plain", options={"block_size": 4})
    with LLM(model()) as llm:
        for refused in ({"logprobs": 0}, {"presence_penalty": 1}):
            with pytest.raises(InputError, match=next(iter(refused))):
                llm.generate("hi", params(**refused))
