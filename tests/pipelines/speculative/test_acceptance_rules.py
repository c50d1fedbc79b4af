"""The rules that keep the target's distribution: proved on a toy model, and then run in the engine."""

import json
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from typer.testing import CliRunner

from outrider.pipelines.registry import method as methods
from outrider.pipelines.registry.method import find_method
from outrider.pipelines.speculative.acceptance import block, rejection
from outrider.pipelines.speculative.acceptance.rule import AcceptanceRule, accept_exact_match
from outrider.pipelines.speculative.draft_sampling import DraftSampler, apply_sampling_params
from outrider.pipelines.speculative.drafters.tree_drafter import TreeDrafter
from outrider.pipelines.speculative.loops.drafter_session import DrafterSession
from outrider.pipelines.speculative.rng import KeyedRNG
from outrider.pipelines.speculative.trees.chain import ChainOptions, grow_chain
from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import LogitAdjustments, SamplingMetadata
from outrider.tuning.sweep.vllm import speculative_config
from tests.support.decoders import LETTERS, PROMPTS, assert_nothing_held, decoder, drafter_of, replies, run, total
from tests.support.eagle import LAYERS, RandomEagleHead
from tests.support.enumeration import (
    SmallCacheExpander,
    ToyExpander,
    distance,
    mean_length,
    outcomes,
    plain,
    propose,
    round_distribution,
    sampled,
    toy,
    toy_method,
    verified,
)

ROUNDING = 1e-7  # penalties are in float32
REJECTION = {"rule": "rejection"}
SOUND = [
    ("rejection-sampling", {"draft_length": 3}),
    ("block-verification", {"draft_length": 3}),
    ("speculative", {"rule": "block", "draft_length": 3, "min_confidence": 0.3}),
    ("multi-candidate-sd", {"candidates": [2, 1]}),
    ("multi-candidate-sd", {"candidates": [1, 3]}),
    ("spectr", {"paths": 2, "draft_length": 2}),
    ("spectr", {"paths": 3, "draft_length": 1}),
    ("gbv", {"paths": 2, "draft_length": 2}),
    ("gbv", {"paths": 3, "draft_length": 1}),
    ("sequoia", REJECTION | {"nodes": 3, "max_depth": 2}),
    ("dyspec", REJECTION | {"nodes": 3}),
    ("recursive-sd", REJECTION | {"draft_length": 2}),
    ("svip", {"rule": "block", "draft_length": 3, "max_entropy": 0.95}),
    ("specdec-plus-plus", {"rule": "block", "draft_length": 3}),
]
IN_THE_ENGINE = ["rejection-sampling", "block-verification", "multi-candidate-sd", "spectr", "gbv"]
GRAMMAR = 'start: "{\\"name\\": \\"" /[a-d]{3,9}/ "\\"}"'


def law(name, options, params, expander=None, **limits):
    rule, drafter = toy_method(name, options, expander)
    assert rule.exactness == "same-distribution"
    return round_distribution(drafter, rule.accept, params, **limits)


@pytest.mark.parametrize(("name", "options"), SOUND, ids=str)
def test_a_round_has_exactly_the_targets_distribution(name, options):
    # The second has tokens that only one of the models can draw, a penalty on the path, and too few nodes.
    for params, max_nodes in ((sampled(), 99), (sampled(temperature=0.7, top_k=2, frequency_penalty=0.8), 3)):
        found = law(name, options, params, max_nodes=max_nodes)
        assert distance(found, partial(plain, params)) < ROUNDING
        assert mean_length(found) > 1.2


@pytest.mark.parametrize(("name", "options"), [*SOUND, ("gbv", {"paths": 2, "draft_length": 3})], ids=str)
def test_a_round_that_the_drafters_cache_cuts_short_has_the_targets_distribution(name, options):
    params = sampled(top_k=2)
    for slots in (2, 4):  # the second or the third level fits only if it is narrow
        found = law(name, options, params, SmallCacheExpander(slots))
        assert distance(found, partial(plain, params)) < ROUNDING
        assert mean_length(found) > 1.2


@pytest.mark.parametrize("name", ["gbv", "spectr"])
def test_three_paths_of_two_tokens_have_the_targets_distribution(name):
    params = sampled(top_k=2)
    assert distance(law(name, {"paths": 3, "draft_length": 2}, params), partial(plain, params)) < ROUNDING


def test_drafts_that_are_not_sampled_need_no_proposal_distribution():
    drafter = TreeDrafter(ToyExpander(), partial(grow_chain, ChainOptions(3)), 1)
    for rule in (rejection.REJECTION_SAMPLING.accept, block.BLOCK_VERIFICATION.accept):
        assert distance(round_distribution(drafter, rule, sampled()), partial(plain, sampled())) < ROUNDING


def test_each_rule_accepts_what_its_theory_says():
    def accepted(name, **options):
        return mean_length(law(name, options, sampled())) - 1

    p, q = toy(0, ()), toy(1, ())
    one = np.minimum(p, q).sum()
    assert accepted("rejection-sampling", draft_length=1) == pytest.approx(one)
    assert accepted("multi-candidate-sd", candidates=[3]) == pytest.approx(1)  # every token is offered
    assert accepted("block-verification", draft_length=3) > accepted("rejection-sampling", draft_length=3) + 0.01
    assert accepted("gbv", paths=1, draft_length=3) == pytest.approx(accepted("block-verification", draft_length=3))

    order = np.argsort(p / q)
    best_of_two = np.diff(np.concatenate(([0], q[order].cumsum())) ** 2)
    assert accepted("gbv", paths=2, draft_length=1) == pytest.approx(np.minimum(p[order], best_of_two).sum())
    divisors = np.linspace(1, 2, 10001)
    each = np.minimum(q, p / divisors[:, None]).sum(1)
    either = 1 - (1 - each[np.argmax(2 - each <= divisors)]) ** 2
    assert one < accepted("spectr", paths=2, draft_length=1) == pytest.approx(either, abs=1e-3)


def test_a_drafter_that_is_the_target_is_always_accepted():
    for name in ("rejection-sampling", "block-verification", "spectr"):
        found = law(name, {"draft_length": 2}, sampled(top_k=2), ToyExpander(partial(toy, 0)))
        assert mean_length(found) == pytest.approx(3, abs=1e-3)


def argmax_with_softmax_probs(patch):
    patch.setattr("outrider.pipelines.speculative.draft_sampling.sample_token", lambda q, rng: max(q, key=q.get))


def resample_from_all_of_p(patch):
    """The draft token is not sampled here, so it has no proposal distribution."""
    patch.setattr(DraftSampler, "sample_children", lambda self, node, q, count, rng: node.add(next(iter(q)), 1.0))
    patch.setattr(rejection, "residual_probs", lambda p, q: p)


def residual_on_the_wrong_side(patch):
    def residual_probs(p, q):
        residual = np.zeros_like(p)
        residual[list(q)] = np.maximum(0, list(q.values()) - p[list(q)])
        return residual

    patch.setattr(rejection, "residual_probs", residual_probs)


def residual_without_the_weight(patch):
    honest = block.residual_probs
    patch.setattr(block, "residual_probs", lambda p, q: honest(p / p.sum(), q))


FAULTS = [
    ("rejection-sampling", argmax_with_softmax_probs),
    ("rejection-sampling", resample_from_all_of_p),
    ("rejection-sampling", residual_on_the_wrong_side),
    ("block-verification", residual_without_the_weight),
]


@pytest.mark.parametrize(("name", "plant"), FAULTS)
def test_the_enumeration_sees_a_planted_fault(name, plant, monkeypatch):
    plant(monkeypatch)
    assert distance(law(name, {"draft_length": 2}, sampled()), partial(plain, sampled())) > 0.005


@pytest.mark.parametrize(("name", "plant"), [*FAULTS, ("block-verification", None)])
def test_verify_catches_a_planted_fault_and_passes_a_sound_rule(name, plant, tiny, monkeypatch, tmp_path):
    from outrider.cli import app

    if plant:
        plant(monkeypatch)
    (tmp_path / "prompts.txt").write_text("ab\ncd\n")
    sharp = partial(tiny, initializer_range=0.3)
    draft = sharp() if plant is resample_from_all_of_p else sharp(blur=0.1)  # that bias grows with the draft's chance
    flags = ["--model", sharp(), "--draft", draft, "--prompts", str(tmp_path / "prompts.txt")]
    flags += ["--temperature", "1", "--max-tokens", "17", "--sample-tokens", "256", "--concurrency", "16", "--raw"]
    result = CliRunner().invoke(app, ["verify", "--method", name, "--json", *flags])
    [check] = json.loads(result.stdout)["checks"]
    assert result.exit_code == bool(plant) == bool(check["verdict"]["symptom"]), check
    assert check["accepted"]


@pytest.mark.parametrize("name", IN_THE_ENGINE)
def test_a_rule_keeps_to_the_request(name, tiny):
    greedy = {"logit_bias": LETTERS, "frequency_penalty": 0.5, "logprobs": 2, "max_tokens": 12}
    expected = run(decoder("plain", tiny()), **greedy)
    made = decoder(name, tiny(), tiny(blur=0.1))
    outputs = run(made, **greedy)
    assert replies(outputs) == replies(expected) and outputs[0].logprobs == expected[0].logprobs

    for output in (outputs := run(made, temperature=1, top_k=5, logprobs=5)):
        for token, entry in zip(output.token_ids, output.logprobs, strict=True):
            assert entry.logprob == pytest.approx(entry.top[token], abs=1e-5)
    assert 0 < total(outputs, "accepted") < total(outputs, "drafted")
    assert replies(run(made, PROMPTS[:1], temperature=1, top_k=5)) == replies(outputs[:1])

    for output in run(made, temperature=1, logit_bias=LETTERS, stop=["a", "b"], max_tokens=99):
        assert output.finish_reason == "stop" and not {64, 65} & set(output.token_ids[:-1])
    for output in run(made, temperature=1, grammar=GRAMMAR, ignore_eos=False, max_tokens=40):
        assert re.fullmatch("[a-d]{3,9}", json.loads(output.text)["name"])
    assert_nothing_held(made)


def test_no_round_reuses_the_random_numbers_of_another(tiny, monkeypatch):
    """Block verification depends on tokens that are then drafted again, so reusing their noise would be a bias."""
    numbers, uniform = [], KeyedRNG.uniform
    monkeypatch.setattr(KeyedRNG, "uniform", lambda rng: numbers.append(uniform(rng)) or numbers[-1])
    run(decoder("gbv", tiny(), tiny(blur=0.2)), PROMPTS[:1], temperature=1, n=2)
    assert len(set(numbers)) == len(numbers) > 200


@pytest.mark.parametrize("head", [False, True], ids=["model", "head"])
def test_chains_that_share_a_full_cache_are_never_stopped_midway(head, tiny, tmp_path):
    target = tiny(num_hidden_layers=LAYERS) if head else tiny()
    draft = RandomEagleHead(3).save(tmp_path) if head else tiny(blur=0.1)
    made = decoder("gbv", target, draft, {"paths": 3})
    expander, asked = drafter_of(made).expander.expander, []
    expand, expander.kv_cache.allocator.num_slots = expander.expand, 60

    def recording(frontiers, num_candidates):
        probs = expand(frontiers, num_candidates)
        asked.extend((node.depth, node in probs) for nodes in frontiers.values() for node in nodes)
        return probs

    expander.expand = recording
    run(made, PROMPTS[1:], temperature=1, top_k=3, n=2)
    assert {answered for _, answered in asked} == {True} and {depth for depth, _ in asked} == {0, 1, 2, 3}
    assert_nothing_held(made)


def test_preemption_drops_no_sampled_draft(tiny, monkeypatch):
    """Dropping would favour small drafts, and a draft's size depends on its tokens."""
    drafted, judged, collect, observe = [], [], DrafterSession.collect, DrafterSession.observe

    def collecting(session, call):
        tree = yield from collect(session, call)
        drafted.extend(tree.tokens)
        return tree

    monkeypatch.setattr(DrafterSession, "collect", collecting)
    monkeypatch.setattr(DrafterSession, "observe", lambda *own: judged.extend(own[1].tokens) or observe(*own))
    made = decoder("gbv", tiny(), tiny(blur=0.1), cache_tokens=64, prefill_chunk=7)
    outputs = run(made, PROMPTS, temperature=1, top_k=3, n=4)
    assert total(outputs, "preemptions") > 3 and len(judged) == len(drafted) > 100


def test_a_head_is_asked_without_noise_and_held_to_the_grammar():
    class Spy(ToyExpander):
        def expand(self, frontiers, num_candidates):
            temperatures.extend(history.sampler.metadata(history.tokens).temperature for history in frontiers)
            return super().expand(frontiers, num_candidates)

    temperatures = []
    assert len(propose(toy_method("rejection-sampling", {}, Spy())[1], sampled()).proposal_probs) == 4
    assert temperatures == [0] * 4
    only_odd = LogitAdjustments(np.zeros(0, np.int32), np.zeros((0, 3), np.float32), 1.0, np.array([0b1010], np.uint32))
    assert apply_sampling_params(
        {0: 0.6, 1: 0.3, 3: 0.1}, SamplingMetadata(0.5, adjustments=only_odd)
    ) == pytest.approx({1: 0.9, 3: 0.1})


@pytest.mark.parametrize("name", IN_THE_ENGINE)
def test_a_row_that_failed_fails_the_reply_only_if_it_is_reached(name):
    rule, drafter = toy_method(name, {})
    tree, readout, sampling = verified(propose(drafter, sampled(), max_depth=2), sampled())
    readout.tokens[1], readout.logits[1] = [-1], np.nan
    ends = {(rows[-1], token) for (rows, token), _ in outcomes(lambda: rule.accept(tree, readout, sampling))}
    assert {row for row, token in ends if token < 0} <= {1} and all(token < 0 for row, token in ends if row == 1)


def test_a_rule_and_a_shape_count_things_of_their_own(tiny, monkeypatch):
    def shape(root, history):
        history.counts["grown"] += 1
        return grow_chain(ChainOptions(2), root, history)

    def rule(tree, readout, sampling):
        tree.count("judged", len(tree.tokens))
        return accept_exact_match(tree, readout)

    own = replace(
        find_method("speculative"), rule=AcceptanceRule(rule), drafter=lambda _, given: TreeDrafter(given, shape, 1)
    )
    monkeypatch.setitem(methods._METHODS, "speculative", own)
    [output] = run(decoder("speculative", tiny(), tiny()), PROMPTS[:1], max_tokens=10)
    assert output.stats.own_counters == {"grown": 3, "judged": 6}


@pytest.mark.parametrize("candidates", [[], [2, 0], [16, 16], [1] * 300])
def test_a_tree_that_cannot_be_is_refused(candidates):
    with pytest.raises(InputError, match="candidates"):
        find_method("multi-candidate-sd").configure({"candidates": candidates})


def test_vllm_is_given_the_rule():
    config = speculative_config("speculative", {"rule": "block"}, "small")
    assert (config["draft_sample_method"], config["rejection_sample_method"]) == ("probabilistic", "block")
