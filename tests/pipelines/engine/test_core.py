"""The engine core: batching, cancellation, failures of single requests, samples and positions."""

import gc
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from outrider.pipelines.engine.request import Request
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.core.errors import InputError, OutriderError
from tests.support.decoders import (
    LETTERS,
    PROMPTS,
    assert_nothing_held,
    decoder,
    drafter_of,
    params,
    replies,
    run,
    total,
    worker_of,
)


def test_others_decode_while_a_long_prompt_is_prefilled(tiny):
    engine = worker_of(decoder("plain", tiny(), prefill_chunk=7)).engine
    engine.submit(Request(0, [1], params(), 0))
    engine.submit(Request(1, list(range(70)), params(), 0))
    assert [[piece.request for piece in engine.step()] for _ in range(10)] == [[0]] * 9 + [[0, 1]]


def test_queued_and_running_requests_are_cancelled(tiny):
    made = decoder("speculative", tiny(), tiny(), max_batch=1)
    engine = worker_of(made).engine
    for id in range(3):
        engine.submit(Request(id, [id], params(), 0))
    assert {piece.request for _ in range(2) for piece in engine.step()} == {0}
    for id in (1, 0, 0, 99):
        engine.finish_request(id)
    assert {piece.request for piece in worker_of(made).advance(60).pieces} == {2}
    assert_nothing_held(made)


def test_a_stream_collected_in_mid_step_harms_nobody(tiny, monkeypatch):
    expected = replies(run(decoder("plain", tiny())))
    made = decoder("speculative", tiny(), tiny())
    streams = [made.stream([(PROMPTS[2], params(max_tokens=400))])]
    next(streams[0])
    paths = Tree.paths  # which the stream's own coroutine calls
    monkeypatch.setattr(Tree, "paths", lambda tree: streams.clear() or paths(tree))
    assert replies(piece.output for _, piece in made.stream([(PROMPTS[0], params())]) if piece.output) == expected[:1]
    assert_nothing_held(made)


@pytest.mark.parametrize("backend", ["c", "torch"])
@pytest.mark.parametrize("method", ["plain", "speculative"])
def test_logits_that_are_not_finite_fail_one_request(tiny, tmp_path, backend, method):
    weights = shutil.copytree(tiny(), tmp_path / "model") / "model.safetensors"
    tensors = load_file(weights)
    tensors["model.embed_tokens.weight"][200] = float("nan")
    save_file(tensors, weights, {"format": "pt"})
    expected = replies(run(decoder("plain", tiny()), logit_bias=LETTERS))
    made = decoder(method, str(weights.parent), tiny(), backend=backend)
    for _ in ("fresh slots", "slots that held NaN"):
        failed, *others = made.results([(prompt, params(logit_bias=LETTERS)) for prompt in [[1, 200, 3], *PROMPTS]])
        assert "not finite" in str(failed)
        assert replies(others) == expected
    assert_nothing_held(made)


def test_a_drafter_that_raises_fails_one_request_and_spoils_no_cache(tiny, monkeypatch):
    made = decoder("speculative", tiny(), tiny())
    model = worker_of(made, "draft").model
    real = model.run

    def run_or_fail(segments):
        if any(list(segment.tokens[:2]) == [200, 201] for segment in segments):
            raise RuntimeError("broken")
        return real(segments)

    monkeypatch.setattr(model, "run", run_or_fail)
    failed, other = made.results([([200, 201], params()), ([5, 99, 42, 180, 11, 230], params())])
    assert isinstance(failed, OutriderError) and "broken" in str(failed)
    assert other.stats.accepted == other.stats.drafted > 0
    assert_nothing_held(made)


@pytest.mark.parametrize("prompt", [[], [257], [-1]])
def test_a_bad_request_is_answered_with_its_error(tiny, prompt):
    failed, other = decoder("plain", tiny()).results([(prompt, params()), ([1], params())])
    assert isinstance(failed, InputError) and len(other.token_ids) == 24


def test_samples_differ_repeat_and_share_the_prompt(tiny):
    samples = run(decoder("speculative", tiny(), tiny()), PROMPTS[:1], n=4, temperature=1)
    assert [output.sample for output in samples] == [0, 1, 2, 3]
    assert len({tuple(output.token_ids) for output in samples}) == 4
    assert [output.stats.cached_tokens for output in samples] == [0, *[len(PROMPTS[0]) - 1] * 3]
    assert replies(run(decoder("plain", tiny()), PROMPTS[:1], n=4, temperature=1)) == replies(samples)
    assert replies(run(decoder("plain", tiny()), PROMPTS[:1], temperature=1)) == replies(samples[:1])


def test_a_random_seed_is_reported(tiny):
    made = decoder("plain", tiny())
    first, second = run(made, [[1], [1]], seed=None, temperature=1)
    assert first.token_ids != second.token_ids
    assert replies(run(made, [[1]], seed=first.seed, temperature=1)) == replies([first])


def test_an_interrupted_step_is_recovered_from(tiny, monkeypatch):
    made = decoder("speculative", tiny(), tiny())
    expected = replies(run(made))

    def interrupt(segments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(worker_of(made, "draft").model, "run", interrupt)
        run(made)
    assert replies(run(made)) == expected
    assert_nothing_held(made)


@pytest.mark.parametrize("method", ["speculative", "auto"])
@pytest.mark.slow
def test_thousands_of_requests_leave_memory_and_acceptance_steady(tiny, method):
    made = decoder(method, tiny(), tiny(), max_batch=4, cache_tokens=64)
    objects, accepted = [], []
    for round in range(4):
        accepted.append(total(run(made, [[round, i % 256, i // 256] for i in range(500)], max_tokens=3), "accepted"))
        gc.collect()
        objects.append(len(gc.get_objects()))
    assert objects[-1] - objects[1] < 300
    assert min(accepted) > 0.8 * max(accepted)
    assert (
        worker_of(made).engine.kv_cache_manager.num_cached_slots <= 64 and not drafter_of(made).expander.kv_cache.states
    )
    assert_nothing_held(made)


@pytest.mark.parametrize("method", ["plain", "speculative"])
def test_positions_do_not_depend_on_how_many_slots_a_sequence_holds(tiny, monkeypatch, method):
    prompt = list(range(40))
    expected = replies(run(decoder("plain", tiny()), [prompt]))
    made = decoder(method, tiny(), tiny(), prefill_chunk=7)
    engine, model, segments = worker_of(made).engine, worker_of(made).model, []
    monkeypatch.setattr(model, "run", lambda batch, run=model.run: segments.extend(batch) or run(batch))
    engine.submit(Request(-1, prompt, params(), 0))
    engine.step()
    sequence = engine.scheduler.running[-1]
    sequence.cache._allocator.free(sequence.cache.slots[2:5].tolist())  # as a policy that evicts tokens would
    sequence.cache.slots = np.delete(sequence.cache.slots, [2, 3, 4])
    assert (sequence.num_computed_tokens, sequence.num_tokens_to_prefill) == (7, 32)
    worker_of(made).advance(60)

    for segment in segments[2:]:  # the second chunk was already queued
        assert segment.positions[0] == len(segment.context) + 3
        assert segment.tokens[0] == sequence.tokens[segment.positions[0]]
    assert sequence.num_output_tokens == 24
    again = run(made, [prompt])
    assert again[0].stats.cached_tokens == 7 and replies(again) == expected
    assert_nothing_held(made)
