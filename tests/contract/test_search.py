"""What holds for every search method."""

from contextlib import closing

import pytest

from outrider import InputError, OutriderError
from outrider.pipelines.decoder import Decoder
from outrider.pipelines.registry.method import all_methods
from outrider.platform.config import DecoderConfig
from outrider.platform.prompts import Prompt
from tests.support.decoders import PROMPTS, decoder, params, replies, run, total
from tests.support.search import END, NEWLINE, REWARDS, STEPS, A, assert_nothing_held, guided

SAMPLING = {"temperature": 1, "max_tokens": 12, "logit_bias": STEPS | {END: 48.0}, "ignore_eos": False}


@pytest.fixture(params=[each for each in all_methods() if each.family == "guided"], ids=lambda method: method.name)
def method(request):
    return request.param


def test_a_reply_depends_on_neither_the_batch_nor_speculation(method, tiny):
    models = tiny(), tiny(blur=0.05)
    alone = run(guided(method.name, *models, max_batch=1), **SAMPLING)
    made = guided(method.name, *models, speculation="speculative")
    assert replies(run(made, **SAMPLING)) == replies(alone)
    assert_nothing_held(made)
    for output in alone:
        assert output.text == made.tokenizer.decode(output.token_ids)
        assert output.token_ids[-1] == END if output.finish_reason == "stop" else len(output.token_ids) == 12
        assert output.stats.target_flops + output.stats.draft_flops > 0 <= output.stats.discarded_tokens


@pytest.mark.parametrize("cap", [1, 5])
def test_a_reply_with_no_separator_ends_at_its_cap(method, tiny, cap):
    outputs = run(guided(method.name, tiny(), tiny(seed=1)), logit_bias={A: 100.0}, max_tokens=cap)
    assert replies(outputs) == [([A] * cap, "a" * cap, "length")] * 3


def test_pieces_add_up_to_a_reply_that_a_stop_string_ends(method, tiny):
    made = guided(method.name, tiny(), tiny(seed=1))
    job = PROMPTS[0], params(temperature=9, logit_bias={A: 500.0, NEWLINE: 500.0}, stop=["a\na"], max_tokens=48)
    pieces = [piece for _, piece in made.stream([job])]
    output = pieces[-1].output
    assert "".join(piece.text for piece in pieces) == output.text
    assert [id for piece in pieces for id in piece.token_ids] == output.token_ids
    spelled = made.tokenizer.decode(output.token_ids)
    assert spelled == output.text + "a\na" if output.finish_reason == "stop" else "a\na" not in spelled


def test_a_cancelled_search_frees_everything(method, tiny):
    made = guided(method.name, tiny(), tiny(seed=1))
    jobs = [(PROMPTS[0], params(max_tokens=length, logit_bias=STEPS, temperature=1)) for length in (1, 400)]
    with closing(made.stream(jobs)) as pieces:
        next(pieces)
    assert_nothing_held(made)


def test_a_request_can_ask_for_plain_decoding(method, tiny):
    outputs = run(guided(method.name, tiny(), tiny(seed=1)), **SAMPLING, speculate=False)
    assert replies(outputs) == replies(run(decoder("plain", tiny()), **SAMPLING))


def test_a_missing_model_is_named_before_anything_loads(method, tiny):
    if method.reward == "required":
        with pytest.raises(InputError, match="--reward"):
            Decoder(DecoderConfig(tiny(), method.name, tiny()))
    if method.draft_generates:
        with pytest.raises(InputError, match="--draft"):
            Decoder(DecoderConfig(tiny(), method.name, reward=f"{REWARDS}:share_of_a"))
    with pytest.raises(InputError, match="would change the candidates"):
        Decoder(DecoderConfig(tiny(), method.name, tiny(), {"speculation": "best-of-n"}))


def test_a_scorer_that_fails_ends_its_request_alone(tiny):
    made = guided("best-of-n", tiny(), reward="picky", n=2)
    jobs = [made.make_job(Prompt(0, "", text=text), params(max_tokens=4)) for text in ("raise", "fine", "nan")]
    raised, fine, nan = made.results(jobs)
    assert isinstance(raised, OutriderError) and "no such thing" in str(raised)
    assert isinstance(nan, OutriderError) and "nan" in str(nan).lower()
    assert len(fine.token_ids) == 4
    assert_nothing_held(made)


def test_candidates_share_the_prompt_and_the_passes(tiny):
    [output] = run(guided("best-of-n", tiny(), n=8), PROMPTS[:1], max_tokens=10)
    stats = output.stats
    assert (stats.target_tokens, stats.target_passes) == (len(PROMPTS[0]) - 1 + 8 * 10, 10)
    assert (stats.discarded_tokens, stats.reward_calls) == (70, 8)
    assert stats.target_flops == stats.target_tokens * 2 * (2 * 64 * (64 + 32 + 32 + 64 + 3 * 96) + 64 * 257)


def test_candidates_speculate_and_count_its_cost(tiny):
    outputs = run(guided("best-of-n", tiny(), tiny(), n=3, speculation="speculative"), max_tokens=10)
    assert total(outputs, "target_passes") <= 4 * 3 and total(outputs, "accepted") > 3 * 3 * 5
    assert total(outputs, "draft_flops") > total(outputs, "draft_tokens") > total(outputs, "accepted")


def test_steps_survive_a_full_cache(tiny):
    sampling = SAMPLING | {"ignore_eos": True, "max_tokens": 30}
    cramped = run(guided("reward-beam", tiny(), settings={"cache_tokens": 70}), **sampling)
    assert total(cramped, "preemptions")
    assert replies(cramped) == replies(run(guided("reward-beam", tiny()), **sampling))


def test_grammars_penalties_and_logprobs_span_steps(tiny):
    sampling = {"grammar": r"start: /([ab]{2}\n){4}/", "ignore_eos": False, "frequency_penalty": 1.5, "logprobs": 2}
    [stepped] = run(guided("reward-beam", tiny(), beams=1, branches=1), PROMPTS[:1], **sampling, temperature=1)
    [plain] = run(decoder("plain", tiny()), PROMPTS[:1], **sampling, temperature=1)
    assert stepped.stats.steps == 5 and (stepped.token_ids, stepped.logprobs) == (plain.token_ids, plain.logprobs)
