"""The rules that change the reply, and the classifiers that `outrider train` fits for a rule and a tree policy."""

import re
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from outrider.pipelines.methods.speculative.acceptance.fuzzy_sd import divergence
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.models.predictors.token_critic import FILE_NAME, CriticNetwork, TokenCritic, critic_bytes
from outrider.platform.prompts import Prompt
from outrider.platform.sampling.params import SamplingParams
from outrider.tuning.training import train as training
from outrider.tuning.training.data import TrainingText
from outrider.tuning.training.experiment import Experiment
from outrider.tuning.training.registry import find_task
from tests.support.decoders import LETTERS, PROMPTS, UNQUANTISED, assert_nothing_held, decoder, replies, run, total
from tests.support.enumeration import distance, plain, round_distribution, sampled, toy, toy_method
from tests.support.exactness import assert_exact_method

JUDGE, SPECDEC = "judge-decoding", "specdec-plus-plus"


@pytest.fixture(scope="module")
def models(tiny):
    return tiny(), tiny(blur=0.1)


@pytest.fixture(scope="module")
def read(models):
    """read(role, tokens) is the log-probabilities and final states by transformers, of the target (0) or draft (1)."""
    loaded = [AutoModelForCausalLM.from_pretrained(name).eval() for name in models]

    @torch.no_grad()
    def read(role, tokens):
        output = loaded[role](torch.tensor([tokens]), output_hidden_states=True)
        return output.logits[0].log_softmax(-1), output.hidden_states[-1][0]

    return read


def random_critic(folder, kind, target, reads, blocks=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = CriticNetwork(Checkpoint(reads).config.hidden_size, blocks).requires_grad_(False)
    (folder / FILE_NAME).write_bytes(critic_bytes(network, kind, Checkpoint(target), Checkpoint(reads)))
    return network


def test_divergences_by_hand():
    p, q = np.array([0.5, 0.25, 0.25]), {1: 0.5}  # as two outcomes, (0.25, 0.75) and (0.5, 0.5)
    kl = 0.25 * np.log(0.5) + 0.75 * np.log(1.5)
    js = (0.25 * np.log(2 / 3) + 0.75 * np.log(6 / 5) + 0.5 * np.log(4 / 3) + 0.5 * np.log(4 / 5)) / 2
    assert [divergence(kind, p, q) for kind in ("tv", "kl", "js")] == pytest.approx([0.25, kl, js])


@pytest.mark.parametrize("threshold", [0, 0.3, 1])
def test_fuzzy_sd_samples_from_the_drafter_where_it_is_close(threshold):
    def expected(path):
        is_close = len(path) < 2 and np.abs(toy(0, path) - toy(1, path)).sum() / 2 < threshold
        return toy(int(is_close), path)

    rule, drafter = toy_method("fuzzy-sd", {"divergence": "tv", "threshold": threshold, "draft_length": 2})
    law = round_distribution(drafter, rule.accept, sampled())
    assert distance(law, expected) < 1e-9
    assert (distance(law, partial(plain, sampled())) > 0.01) == bool(threshold)


def test_speculative_contrastive_samples_from_the_contrast():
    def expected(path):
        p, q = toy(0, path), toy(1, path)
        weights = np.where(p >= 0.3 * p.max(), p**1.7 / q**0.7, 0) ** (1 / 0.8)
        return weights / weights.sum()

    rule, drafter = toy_method("speculative-contrastive", {"alpha": 0.3, "beta": 0.7, "draft_length": 2})
    law = round_distribution(drafter, rule.accept, sampled(temperature=0.8))
    assert distance(law, expected) < 1e-9 and max(map(len, law)) == 3


def test_speculative_contrastive_is_contrastive_decoding_at_temperature_zero(models, read):
    [output] = run(decoder("speculative-contrastive", *models, {"beta": 1}), PROMPTS[2:])
    p, q = (read(role, PROMPTS[2] + output.token_ids)[0][len(PROMPTS[2]) : -2] for role in range(2))
    scores = 2 * p - torch.maximum(q, q.topk(32).values[:, -1:])
    best = scores.masked_fill(p < p.amax(1, keepdim=True) + np.log(0.1), -np.inf).argmax(1)
    assert output.token_ids[1:-1] == best.tolist() != p.argmax(1).tolist()
    assert output.stats.accepted


def test_the_judge_keeps_a_differing_token_just_when_it_approves_of_that_tokens_state(models, read, tmp_path):
    network, text = random_critic(tmp_path, JUDGE, models[0], models[0]), list(PROMPTS[2])
    [output] = run(decoder(JUDGE, *models, {"predictor": str(tmp_path), "draft_length": 99}), [text], max_tokens=16)
    verdicts = []
    for place, token in enumerate(output.token_ids):
        own, drafted_token = (int(read(role, text)[0][-1].argmax()) for role in range(2))
        if own != drafted_token and 0 < place < 15:  # the first and the last are never drafted
            verdicts.append(bool(network(read(0, [*text, drafted_token])[1][-1]) > 0))
            own = drafted_token if verdicts[-1] else own
        assert token == own
        text.append(token)
    assert 0 < output.stats.waved_through == sum(verdicts) < len(verdicts)


@pytest.mark.parametrize(
    ("name", "options", "strict"),
    [
        ("fuzzy-sd", {"threshold": 1}, {"threshold": 0}),
        (JUDGE, {"threshold": 0}, {"threshold": 1}),
        ("speculative-contrastive", {"beta": 3}, {"beta": 0}),
    ],
)
def test_a_lossy_rule_keeps_to_the_request(name, options, strict, models, read, tmp_path):
    random_critic(tmp_path, JUDGE, models[0], models[0])
    judge, short = {"predictor": str(tmp_path)} if name == JUDGE else {}, {"max_tokens": 12, "repetition_penalty": 1.5}
    expected = replies(run(decoder("plain", models[0]), **short))
    assert replies(run(decoder(name, *models, strict | judge), **short)) == expected
    made = decoder(name, *models, options | judge)
    assert replies(run(made, **short)) != expected == replies(run(made, **short, speculate=False))

    for sampling in ({}, {"temperature": 1, "top_k": 2}):
        [output] = run(made, PROMPTS[2:], logprobs=0, **sampling)
        rows = read(0, PROMPTS[2] + output.token_ids)[0][len(PROMPTS[2]) - 1 : -1]
        own = rows.gather(1, torch.tensor(output.token_ids)[:, None])
        assert [each.logprob for each in output.logprobs] == pytest.approx(own[:, 0].tolist(), abs=1e-3)
        if sampling and name != "speculative-contrastive":  # whose filters act on the contrast
            assert (rows > own).sum(1).max() == 1
    for output in run(made, temperature=1, logit_bias=LETTERS, stop=["a", "b"], max_tokens=99):
        assert output.finish_reason == "stop" and not {64, 65} & set(output.token_ids[:-1])
    for output in run(made, grammar='start: /[a-d]{3,9}/ "forced" /[ab]{4}/', ignore_eos=False):
        assert re.fullmatch("[a-d]{3,9}forced[ab]{4}", output.text)
    assert_nothing_held(made)


def test_a_critic_answers_as_the_network_that_was_saved(models, tmp_path):
    network = random_critic(tmp_path, SPECDEC, *models, blocks=2)
    critic, states = TokenCritic(str(tmp_path), SPECDEC, Checkpoint(models[0])), 30 * torch.eye(64)[:4] + 1
    assert [critic(state.numpy()) for state in states] == pytest.approx(network(states).sigmoid().tolist(), abs=1e-5)
    assert_exact_method(SPECDEC, *models, {"predictor": str(tmp_path)})


def test_a_critic_that_does_not_fit_is_refused(models, tiny, tmp_path):
    def refusal(name, predictor=str(tmp_path)):
        with pytest.raises(InputError) as caught:
            decoder(name, *models, {"predictor": predictor})
        return str(caught.value)

    other = tiny(num_hidden_layers=5)
    assert "needs a judge" in refusal(JUDGE, None) and "no predictor at" in refusal(JUDGE)
    random_critic(tmp_path, JUDGE, other, other)
    assert f"trained with {other}" in refusal(JUDGE) and f"not a predictor for {SPECDEC}" in refusal(SPECDEC)
    random_critic(tmp_path, SPECDEC, models[0], other)
    assert f"does not fit {models[1]}" in refusal(SPECDEC)
    save_file({}, tmp_path / FILE_NAME, {"format": "outrider-token-critic", "kind": JUDGE, "version": "2"})
    assert "version 2" in refusal(JUDGE)
    (tmp_path / FILE_NAME).write_bytes(b"cut")
    assert "damaged" in refusal(JUDGE)


@pytest.mark.parametrize("kind", [JUDGE, SPECDEC])
def test_the_labels_are_those_of_transformers(kind, models, read):
    prompt = PROMPTS[2]
    [output] = run(decoder("plain", models[0]), [prompt], max_tokens=16)
    tokens, expected = prompt + output.token_ids, []

    def likelihood(text, start):
        return sum(float(row[token]) for row, token in zip(read(0, text)[0][start - 1 :], text[start:], strict=False))

    for at, drafted_token in enumerate(read(1, tokens)[0].argmax(1).tolist()[len(prompt) - 1 : -1], len(prompt)):
        swapped = [*tokens[:at], drafted_token, *tokens[at + 1 : at + 3]]
        if kind == SPECDEC:
            expected.append((read(1, swapped)[1][at], drafted_token == tokens[at]))
        elif drafted_token != tokens[at] and at + 1 < len(tokens):
            expected.append((read(0, swapped)[1][at], likelihood(tokens[: at + 3], at) - likelihood(swapped, at) <= 4))
    config = DecoderConfig(models[0], draft=models[1], quantization=UNQUANTISED, threads=1, prefill_chunk=7)
    options = find_task(kind).configure({"horizon": 2} if kind == JUDGE else {})
    learner = find_task(kind).build_module(options, config, None)
    states, labels = zip(*learner.label(TrainingText("", tokens, len(prompt))), strict=True)
    assert list(labels) == [good for _, good in expected] and len(set(labels)) == 2
    assert torch.allclose(torch.stack(states), torch.stack([state for state, _ in expected]), atol=1e-2)


def test_training_writes_a_head_that_sets_the_drafts_length(models, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "TrainingTracker", Mock(**{"return_value.run": None}))  # which is slow
    prompts = [Prompt(id=id, where="", token_ids=[id, 9]) for id in range(5)]
    config, params = DecoderConfig(models[0], draft=models[1], threads=1), SamplingParams(max_tokens=12)
    drafted = []
    for caution in (0.01, 100):
        options = {"caution": caution, "learning_rate": 0.03}
        outcome = training.train(Experiment(SPECDEC, config, prompts, params, options=options), tmp_path)
        written = DecoderConfig.read(outcome.decoder_file)
        outputs = run(decoder(written.method, *models, written.options), [[1, 9], [2, 9]], max_tokens=12)
        drafted.append(total(outputs, "drafted") / total(outputs, "target_passes"))
    assert drafted[0] > drafted[1] and "held_out/good_share" in outcome.metrics
