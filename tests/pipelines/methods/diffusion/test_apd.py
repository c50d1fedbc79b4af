"""APD against a literal reading of the paper, with transformers as its draft model."""

import pytest
import torch

from outrider.platform.backends.torch.sampler import gumbel_noise
from outrider.platform.backends.torch.threads import one_torch_thread
from outrider.platform.sampling.sampler import Sampler, derive_key
from tests.support.decoders import UNQUANTISED, assert_nothing_held, decoder, params, replies, run, total, worker_of
from tests.support.denoisers import VOCAB_SIZE
from tests.support.diffusion import PROMPTS, ReferenceDenoiser, computed_rows, make_part, model
from tests.support.faults import FaultyPlacement, streamed
from tests.support.model_operation import original, original_logits

model = model


@one_torch_thread()
def literal_apd(literal, draft, weight, lookahead, temperature):
    """The reply, and the number of tokens that each round took."""
    ids, counts, sampler = literal.canvas[: literal.start], [], Sampler(params(), 1, 0, literal.start)
    while masks := min(lookahead, len(literal.canvas) - len(ids)):
        own = literal.probs(ids + [None] * masks)[len(ids) :, :-1].log()  # the draft model has no mask token
        keys = [derive_key(sampler.noise_key(len(ids) + ahead), sum(counts)) for ahead in range(masks)]
        noise = temperature * torch.stack([gumbel_noise(key, VOCAB_SIZE - 1, "cpu") for key in keys])
        proposed = (own + noise).argmax(1)
        theirs = original_logits(draft, [id % (VOCAB_SIZE - 1) for id in ids] + proposed.tolist())[len(ids) - 1 : -1]
        agreed = (weight * own + (1 - weight) * theirs + noise).argmax(1) == proposed
        counts.append(1 + int(agreed[1:].cumprod(0).sum()))
        ids += proposed[: counts[-1]].tolist()
    return ids[literal.start :], counts


@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize(("weight", "lookahead", "temperature"), [(0.7, 100, 0), (0.5, 5, 1.5), (0.97, 100, 1)])
def test_apd_is_the_literal_loop_under_one_noise(model, tiny, family, weight, lookahead, temperature):
    draft, options = original(tiny(seed=1)), {"mixture_weight": weight, "max_lookahead": lookahead, "cache": "none"}
    expected = [
        literal_apd(ReferenceDenoiser(model(family), p, 40), draft, weight, lookahead, temperature) for p in PROMPTS
    ]
    apd = decoder("apd", model(family), tiny(seed=1), options)
    outputs = run(apd, PROMPTS, temperature=temperature, max_tokens=40)
    assert [(o.token_ids, o.stats.target_passes) for o in outputs] == [(ids, len(own)) for ids, own in expected]
    assert 3 < total(outputs, "target_passes") < 120
    several_chunks = max(count for _, own in expected for count in own) > 17  # were checked in one round
    assert several_chunks == (lookahead > 17)
    assert_nothing_held(apd)


def test_a_weight_of_1_accepts_all_that_the_draft_model_can_read(model, tiny):
    options, sampling = {"mixture_weight": 1, "max_lookahead": 20}, {"temperature": 1, "top_k": 9, "max_tokens": 40}
    assert total(run(decoder("apd", model(), tiny(), options), [[7]], **sampling), "target_passes") == 2
    short = decoder("apd", model(), tiny(max_position_embeddings=30), options)
    assert total(run(short, [[7]], **sampling), "target_passes") == 2 + 10


def test_the_draft_model_reads_the_prompt_once(model, tiny, monkeypatch):
    apd, rows = decoder("apd", model(), tiny(), {"max_lookahead": 4}), []
    draft = worker_of(apd, "draft").model
    monkeypatch.setattr(draft, "run", lambda own, real=draft.run: rows.append(sum(map(len, own))) or real(own))
    run(apd, [list(range(100))])
    assert rows[0] == 103 and max(rows[1:]) <= 6


def test_a_cache_too_small_for_the_batch_changes_nothing(model, tiny, monkeypatch):
    expected = replies(run(decoder("apd", model(), tiny()), PROMPTS))
    apd = decoder("apd", model(), tiny())
    worker_of(apd, "draft").scorer.table.num_slots = 36
    assert replies(run(apd, PROMPTS)) == expected
    assert_nothing_held(apd)


def test_the_window_and_the_cache_follow_the_first_mask():
    parts = make_part("blocks", "leading", max_lookahead=5), make_part("cache", "trailing", recompute_window=2)
    assert list(computed_rows(*parts, ["", "aaa", "aaaa", "a" * 13])) == [
        ((0, 5), (-2, 5), 5),
        ((3, 8), (-1, 8), 8),
        ((4, 9), (2, 9), 9),
        ((13, 16), (3, 16), 16),
    ]


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_its_cache_is_exact_with_one_layer_and_computes_less(model, tiny, family):
    cached, uncached = (
        run(decoder("apd", model(family, num_hidden_layers=1), tiny(), own), PROMPTS)
        for own in ({"recompute_window": 1}, {"cache": "none"})
    )
    assert replies(cached) == replies(uncached)
    assert total(cached, "positions") < 0.8 * total(uncached, "positions")


def test_a_reply_waits_for_a_lost_draft_model_and_is_the_same(model, tiny):
    jobs, options = [(prompt, params(temperature=1)) for prompt in PROMPTS], {"mixture_weight": 0.7}
    expected, placement = (
        decoder("apd", model(), tiny(), options).outputs(jobs),
        FaultyPlacement(("draft", 1, "score", 4)),
    )
    remote = placement.decoder(model(), "apd", tiny(), options=options, devices=2, quantization=UNQUANTISED)
    assert replies(streamed(remote, jobs)) == replies(expected) and placement.dismissed == 1


def test_the_commands_find_it_a_draft_model(cli, model, tiny):
    assert cli("verify", "--method", "apd", "--limit", 2, "--max-tokens", 4, "--temperature", 1, "--threads", 1)[0] == 0
    code, printed, _ = cli("check", "--model", model(), "--draft", tiny(), "--max-tokens", 4, "--threads", 1)
    assert code == 0 and "apd" in printed
