"""Each method's own mechanism, against transformers or against a statement of it in plain code."""

import math
from itertools import takewhile

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider import LLM, SamplingParams
from outrider.pipelines.methods.search import cntp, phi_decoding
from outrider.pipelines.methods.search.optscale import prob_below
from outrider.pipelines.methods.search.phi_decoding import cluster_shares, tf_idf
from outrider.pipelines.search.search import Search
from outrider.platform.core.errors import InputError
from outrider.platform.sampling.sampler import derive_key
from outrider.tuning.verify.tiny_models import END_ID

PROMPTS = [[5, 9, 40], [77, 3], [120, 64, 64, 8]]
REWARDS = """
def letters(prompt, reply, reference):
    return sum(each.isascii() and each.isalpha() for each in reply) / (1 + len(reply))

def overlap(prompt, reply, reference):
    return len(set(reply) & set(reference)) / (1 + len(set(reference)))

def length(prompt, reply, reference):
    return 2 + len(reply)
"""
FUNCTIONS = {}
exec(REWARDS, FUNCTIONS)


class Reference:
    def __init__(self, folder):
        self.model, self.tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def id(self, character):
        return self.tokenizer.encode(character)[0]

    def rows(self, prompt, reply, bias=None):
        """The log-probabilities at each of the reply's positions, and at the next."""
        with torch.no_grad():
            logits = self.model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :]
        for id, amount in (bias or {}).items():
            logits[:, id] += amount
        return logits.log_softmax(-1)

    def logprobs(self, prompt, reply, bias=None):
        return self.rows(prompt, reply, bias)[range(len(reply)), reply].numpy()


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny())


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """run(method, options, prompts, **sampling) gives the outputs."""
    (rewards := tmp_path_factory.mktemp("rewards") / "rewards.py").write_text(REWARDS)

    def generate(method, options=None, prompts=PROMPTS, reward=None, draft=None, model=None, **sampling):
        options = {} if method == "plain" else {"speculation": "plain", **(options or {})}
        reward = reward and f"{rewards}:{reward}"
        with LLM(model or tiny(), method=method, options=options, reward=reward, draft=draft, threads=1) as llm:
            return llm.generate(prompts, SamplingParams(**{"max_tokens": 12, "seed": 1} | sampling))

    return generate


@pytest.fixture
def written(monkeypatch):
    """Each path that a step made, in order."""
    paths, add_step = [], Search.add_step
    monkeypatch.setattr(Search, "add_step", lambda *given: paths.append(add_step(*given)) or paths[-1])
    return paths


def ids(outputs):
    return [output.token_ids for output in outputs]


def children(paths, steps):
    return [path for path in paths if path.steps[:-1] == tuple(steps)]


@pytest.mark.parametrize(("ending", "penalty"), [(0, 1.0), (3.5, 1.0), (4, 2.0), (3.5, 0.0)])
def test_a_patience_of_one_is_the_beam_search_of_transformers(run, reference, ending, penalty):
    bias = {END_ID: ending}
    outputs = run("beam-patience", {"patience": 1, "beams": 3, "length_penalty": penalty}, logit_bias=bias)
    settings = {"num_beams": 3, "early_stopping": True, "length_penalty": penalty, "renormalize_logits": True}
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        expected = reference.model.generate(
            torch.tensor([prompt]), max_new_tokens=12, sequence_bias={(END_ID,): float(ending)}, **settings
        )
        assert output.token_ids == expected[0, len(prompt) :].tolist()
        assert output.text == reference.tokenizer.decode(output.token_ids, skip_special_tokens=True)
    assert any(output.finish_reason == "stop" for output in outputs) == (ending > 0)


def test_patience_searches_deeper_and_finds_likelier_replies(run, reference):
    bias = {END_ID: 3}
    impatient, patient = (run("beam-patience", {"patience": p}, logit_bias=bias, max_tokens=20) for p in (0.25, 4))
    gains = [
        reference.logprobs(prompt, late.token_ids, bias).mean()
        - reference.logprobs(prompt, early.token_ids, bias).mean()
        for prompt, early, late in zip(PROMPTS, impatient, patient, strict=True)
    ]
    assert min(gains) >= 0 < max(gains)
    assert any(
        late.stats.target_passes > early.stats.target_passes for early, late in zip(impatient, patient, strict=True)
    )


def test_beams_keep_to_a_grammar_and_to_stops_and_report_the_models_own_logprobs(run, reference):
    sampling = {"grammar": "start: /[ab]{3}cd[ef]/", "stop": "cd", "prompts": PROMPTS[:1]}
    [without], [with_logprobs] = run("beam-patience", **sampling), run("beam-patience", logprobs=1, **sampling)
    assert (len(without.text), set(without.text) - set("ab"), without.finish_reason) == (3, set(), "stop")
    assert (with_logprobs.text, with_logprobs.token_ids) == (without.text, without.token_ids)
    expected = reference.logprobs(PROMPTS[0], with_logprobs.token_ids)
    assert [each.logprob for each in with_logprobs.logprobs] == pytest.approx(expected, abs=1e-3)


def test_deal_adds_the_reward_of_a_greedy_lookahead_to_each_tokens_logprob(run, reference):
    prompt, reply = PROMPTS[0], []

    def score(token, logprob):
        rollout = [*reply, token]
        while len(rollout) < min(len(reply) + 3, 6):
            rollout.append(int(reference.rows(prompt, rollout)[-1].argmax()))
        return logprob + 8 * FUNCTIONS["letters"]("", reference.tokenizer.decode(rollout).rstrip("\ufffd"), None)

    while len(reply) < 6:
        best = reference.rows(prompt, reply)[-1].topk(3)
        reply.append(max(zip(best.indices.tolist(), best.values.tolist(), strict=True), key=lambda f: score(*f))[0])
    settings = {"prompts": [prompt], "max_tokens": 6}
    greedy = ids(run("plain", **settings))
    assert ids(run("deal", {"n": 3, "lookahead": 2}, reward="letters", **settings)) == [reply] != greedy
    assert ids(run("deal", {"n": 3, "lookahead": 2, "strength": 0}, reward="letters", **settings)) == greedy


def test_cntp_tries_more_clauses_the_higher_the_entropy_and_keeps_the_least_perplexing(run, reference, written):
    prompt, bias, low, high = PROMPTS[0], {reference.id(","): 4}, 4.0, 5.2
    options = {"n": 6, "low": low, "high": high}
    [output] = run("cntp", options, [prompt], temperature=1, logit_bias=bias, max_tokens=40, ignore_eos=True)
    reply = next(path for path in written if path.ids() == output.token_ids)
    rows = reference.rows(prompt, output.token_ids, bias)
    counts = (6 * (-(rows * rows.exp()).sum(-1) - low) / (high - low)).floor().clamp(1, 6).int().tolist()
    position, seen = 0, set()
    for index, step in enumerate(reply.steps):
        seen.add(count := counts[position])
        if count == 1:
            assert set(counts[position : position + len(step)]) == {1}
        else:
            candidates = children(written, reply.steps[:index])
            assert len(candidates) in (count, count + 1)  # a first step may have been needed to find the entropy
            best = max(
                candidates[-count:], key=lambda path: reference.logprobs(prompt, path.ids(), bias)[position:].mean()
            )
            assert best.steps[-1] is step
            assert step.text.endswith(cntp.PUNCTUATION) or step is reply.steps[-1]
        position += len(step)
    assert 1 in seen and len(seen) > 2


def test_cntp_is_plain_sampling_where_the_model_is_sure(run):
    assert ids(run("cntp", {"low": 9, "high": 10, "step_tokens": 5}, temperature=1)) == ids(run("plain", temperature=1))
    with pytest.raises(InputError, match="high must be above low"):
        cntp.Options(low=2)


def test_the_first_to_finish_is_the_shortest_and_the_rest_stop_with_it(run, written):
    sampling = {"prompts": PROMPTS[:1], "temperature": 1, "logit_bias": {END_ID: 2.5}, "max_tokens": 60}
    [whole] = run("first-finish-search", {"n": 5, "block": 60}, **sampling)
    lengths = [path.length for path in sorted(written, key=lambda path: path.stream)]
    assert len(whole.token_ids) == min(lengths) < lengths[0]
    [raced] = run("first-finish-search", {"n": 5, "block": 2}, **sampling)
    assert (raced.token_ids, raced.finish_reason) == (whole.token_ids, "stop")
    assert raced.stats.discarded_tokens <= 4 * (min(lengths) + 1) < whole.stats.discarded_tokens


@pytest.mark.parametrize("prompt", PROMPTS)
def test_mbr_keeps_the_reply_that_the_others_rate_best(run, written, prompt):
    [output] = run("mbr-judge", {"n": 6}, [prompt], reward="overlap", max_tokens=24)
    texts = [path.text for path in written]
    totals = [sum(FUNCTIONS["overlap"]("", text, other) for other in texts if other != text) for text in texts]
    assert output.token_ids == written[np.argmax(totals)].ids()
    assert output.stats.reward_calls == 30


@pytest.mark.parametrize(("centre", "scale"), [(0.5, 0.05), (0.7, 0.3), (1.1, 0.2), (-0.1, 0.5)])
def test_optscale_recovers_a_truncated_normal(centre, scale):
    samples = np.random.default_rng(0).normal(centre, scale, 100_000)
    samples = samples[(samples > 0) & (samples < 1)]
    for share in (0.1, 0.5, 0.95):
        assert prob_below(np.quantile(samples, share), samples) == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize(
    ("rewards", "below"), [([0.9] * 3, 0), ([0.2] * 3, 1), ([0, 1], 0.9), ([1, 1 - 1e-4], 0), ([0] * 999 + [1], 1)]
)
def test_optscale_fits_rewards_that_are_nothing_like_normal(rewards, below):
    assert prob_below(0.9, rewards) == pytest.approx(below, abs=0.01)


def test_optscale_takes_the_fewest_samples_that_should_reach_the_goal(run, written):
    counts = []
    for goal in (0.01, 0.2, 0.99):
        written.clear()
        [output] = run("optscale", {"goal": goal, "n": 40}, PROMPTS[:1], reward="letters")
        rewards = [FUNCTIONS["letters"]("", path.text, None) for path in written]
        below = min(max(prob_below(goal, rewards[:4]), 1e-9), 1 - 1e-9)
        assert output.stats.samples == len(written) == np.clip(math.ceil(math.log(0.05, below)), 4, 40)
        assert FUNCTIONS["letters"]("", output.text.rstrip("\ufffd"), None) == max(rewards)
        counts.append(len(written))
    assert 4 == counts[0] < counts[1] < counts[2] == 40
    with pytest.raises(InputError, match="rewards between 0 and 1"):
        run("optscale", reward="length")


@pytest.mark.parametrize("share", [0, 0.6, 0.95, None])
def test_the_target_takes_over_after_the_first_run_that_it_finds_likely(run, reference, tiny, share):
    prompt, draft = PROMPTS[0], tiny(blur=0.3)
    [opening] = ids(run("plain", prompts=[prompt], model=draft, max_tokens=16))
    runs = np.exp(np.convolve(reference.logprobs(prompt, opening), np.ones(3) / 3, "valid"))
    threshold = 1 if share is None else float(np.quantile(runs, share)) * 0.999
    kept = min(16, 3 + len(list(takewhile(lambda mean: mean < threshold, runs))))
    options = {"opening": 16, "window": 3, "threshold": threshold}
    [output] = run("weak-to-strong-decoding", options, [prompt], draft=draft, max_tokens=20)
    [rest] = ids(run("plain", prompts=[prompt + opening[:kept]], max_tokens=20 - kept))
    assert (output.token_ids, output.stats.kept_draft_tokens) == (opening[:kept] + rest, kept)


@pytest.mark.parametrize("recycle", [False, True])
def test_predictive_decoding_takes_the_first_line_of_the_likeliest_rollout(run, reference, written, recycle):
    options = {"n": 4, "lookahead": 3, "step_tokens": 2, "choice_temperature": 1e-6, "recycle": recycle}
    [output] = run("predictive-decoding", options, PROMPTS[:1], ignore_eos=True, max_tokens=16)
    reply, rollouts, recycled = [], [], 0
    while len(reply) < 16:
        count = 4 * min(3, (16 - len(reply)) // 2)
        fresh, written = [path.ids() for path in written[count - 4 : count]], written[count:]
        rollouts = [pair for pair in rollouts if recycle and pair[1][: len(reply)] == reply != pair[1]]
        rollouts += [(reference.logprobs(PROMPTS[0], rollout)[len(reply) :].mean(), rollout) for rollout in fresh]
        reply, recycled = max(rollouts)[1][: len(reply) + 2], recycled + (max(rollouts)[1] not in fresh)
    assert output.token_ids == reply
    assert bool(recycled) == recycle


def test_texts_cluster_by_their_words():
    texts = ["so it is 12 apples", "So it is 12", "it is 12 apples", "we get 99 pears", "we get 99"]
    assert cluster_shares(texts, 2, np.random.default_rng(0)) == pytest.approx([0.6, 0.6, 0.6, 0.4, 0.4])
    for alike in (["", "?", "1"], ["aa bb", "bb aa", "AA BB aa bb"], ["one"]):
        assert set(cluster_shares(alike, 3, np.random.default_rng(0))) == {1}
    rare = 1 + math.log(3 / 2)
    assert tf_idf(["aa aa bb", "aa"]) == pytest.approx(np.array([np.array([2, rare]) / math.hypot(2, rare), [1, 0]]))


def test_phi_decoding_rolls_out_only_the_likely_lines(run, reference, written):
    options = {"beams": 2, "branches": 6, "rounds": 1, "step_tokens": 3, "lookahead": 4}
    [output] = run("phi-decoding", options, PROMPTS[:1], ignore_eos=True)
    lines = children(written, ())
    values = np.array([reference.logprobs(PROMPTS[0], line.ids()).mean() for line in lines])
    likely = [bool(children(written, line.steps)) for line in lines]
    assert likely == list(values >= values.mean() - values.std())
    assert output.stats.rollouts == sum(likely) < len(lines) == 12


@pytest.mark.parametrize(("agreement", "rounds"), [(0.1, 2), (1, 4)])
def test_phi_decoding_stops_searching_once_the_rollouts_agree(run, reference, agreement, rounds):
    options = {"beams": 2, "rounds": 4, "least_rounds": 2, "step_tokens": 1, "agreement": agreement}
    words = {reference.id(letter): 9 for letter in "abc "}
    [output] = run("phi-decoding", options, PROMPTS[:1], logit_bias=words, max_tokens=16)
    assert output.stats.steps == rounds + 1


def test_phi_decoding_samples_half_by_advantage_and_half_by_cluster(run, written, monkeypatch):
    """The clusters back the first of two lines, so it always wins if it gains more, and else half of the time."""
    monkeypatch.setattr(phi_decoding, "cluster_shares", lambda texts, *rest: np.array([30.0, 0])[: len(texts)])
    options = {"beams": 1, "branches": 2, "rounds": 1, "step_tokens": 2, "lookahead": 1, "deviations": 2}
    options["choice_temperature"] = 1e-6
    outputs = run("phi-decoding", options, PROMPTS[:1], n=100, max_tokens=3, temperature=2, ignore_eos=True)
    rollouts, wins = {path.stream: path for path in written}, {True: [], False: []}
    for output in outputs:
        first, second = rollouts[output.sample], rollouts[derive_key(derive_key(output.sample, 0), 1)]
        wins[first.steps[1].logprob > second.steps[1].logprob].append(output.token_ids[:2] == first.ids()[:2])
    assert np.mean(wins[True]) == 1
    assert np.mean(wins[False]) == pytest.approx(0.5, abs=0.2)
