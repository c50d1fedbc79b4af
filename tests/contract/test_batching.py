"""Under every method, batching, chunking, preemption, cancellation and other requests' failures change no reply."""

import pytest

from outrider.platform.core.errors import OutriderError
from tests.support.decoders import (
    LETTERS,
    PROMPTS,
    assert_nothing_held,
    decoder,
    params,
    plain_outputs,
    replies,
    run,
    total,
    worker_of,
)

SAMPLING = {"temperature": 0.8, "logit_bias": LETTERS}
JOBS = [
    (prompt, params(seed=seed, max_tokens=20 + seed, temperature=seed % 3 / 2, logit_bias=LETTERS, logprobs=seed))
    for seed, prompt in enumerate([*PROMPTS, PROMPTS[0][:20], [*PROMPTS[0], 9], PROMPTS[0]])
]


@pytest.fixture(scope="module")
def alone(tiny):
    return [decoder("plain", tiny()).outputs([job])[0] for job in JOBS]


@pytest.mark.parametrize(
    "settings", [{}, {"max_batch": 2}, {"prefill_chunk": 1}, {"prefill_chunk": 7}, {"cache_tokens": 64}], ids=str
)
def test_a_reply_depends_on_its_own_request_alone(method, tiny, alone, settings):
    made = decoder(method.name, tiny(), tiny(blur=0.05), **settings)
    for _ in ("cold", "warm"):
        outputs = made.outputs(JOBS)
        assert replies(outputs) == replies(alone)
        assert [output.logprobs for output in outputs] == [output.logprobs for output in alone]
        assert bool(total(outputs, "preemptions")) == ("cache_tokens" in settings)
        assert_nothing_held(made)


@pytest.mark.parametrize("spare", [1, 2, 3, 9])
def test_a_cache_barely_larger_than_the_prompt(method, tiny, spare):
    prompts = [PROMPTS[2], PROMPTS[2][::-1], [7], [8], PROMPTS[2]]
    size = len(PROMPTS[2]) + spare
    expected = plain_outputs(tiny(), prompts=prompts, **SAMPLING)
    made = decoder(method.name, tiny(), tiny(), cache_tokens=size)
    for prompt, whole, output in zip(prompts, expected, run(made, prompts, **SAMPLING), strict=True):
        assert (output.token_ids, output.finish_reason) == (whole.token_ids[: size - len(prompt)], "length")
    assert_nothing_held(made)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_perfect_drafter_is_right_in_every_round(model_method, tiny, temperature):
    """A faulty draft cache changes no reply. It shows only here, with a cold cache and with a reused prefix."""
    made = decoder(model_method.name, tiny(), tiny())
    for prompt in (PROMPTS[0], PROMPTS[0], [*PROMPTS[0], 1, 2], PROMPTS[1]):
        pieces = [piece for _, piece in made.stream([(prompt, params(temperature=temperature, max_tokens=40))])]
        misses = sum(len(piece.token_ids) == 1 for piece in pieces[1:-1])
        requirements = model_method.default_requirements
        if requirements.concurrent and model_method.name != "saguaro":  # it drafts all but the first and last tokens
            misses = max(0, 38 - pieces[-1].output.stats.accepted)
        # A method that prices its drafts may find that a token of low confidence is not worth its row.
        assert misses <= (len(pieces) // 3 if requirements.cost_tables else 0)


def test_cancelling_frees_both_caches(method, tiny):
    expected = replies(plain_outputs(tiny(), **SAMPLING))
    made = decoder(method.name, tiny(), tiny(), max_batch=2, prefill_chunk=7)
    for taken in (1, 2, 5, 9):
        stream = made.stream(JOBS)
        for _ in range(taken):
            next(stream)
        stream.close()
        run(made, [[1]], max_tokens=1)
        assert_nothing_held(made)
    assert replies(run(made, **SAMPLING)) == expected


def test_a_failing_request_fails_alone(method, tiny, monkeypatch):
    expected = replies(plain_outputs(tiny(), **SAMPLING))
    made = decoder(method.name, tiny(), tiny())
    model = worker_of(made).model
    real = model.run

    def run_or_fail(segments):
        if any(max(segment.positions) > 108 for segment in segments):
            raise RuntimeError("broken")
        return real(segments)

    monkeypatch.setattr(model, "run", run_or_fail)
    failed, *others = made.results([(prompt, params(**SAMPLING)) for prompt in [[64] * 106, *PROMPTS]])
    assert isinstance(failed, OutriderError) and "broken" in str(failed)
    assert replies(others) == expected
    assert_nothing_held(made)
