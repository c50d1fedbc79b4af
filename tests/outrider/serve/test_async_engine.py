import asyncio
from contextlib import aclosing

import pytest

from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.serve.async_engine import AsyncEngine
from outrider.serve.backend import OverloadedError, UnavailableError
from outrider.tuning.verify.tiny_models import tiny_denoiser
from tests.support.decoders import PROMPTS, decoder, params, run, worker_of

LONG = params(max_tokens=7000)


@pytest.fixture
def runner(tiny):
    made = []

    def make(max_queue=4, model=None, **settings):
        config = DecoderConfig(model or tiny(max_position_embeddings=8192), threads=1, **settings)
        made.append(AsyncEngine(Decoder(config), max_queue))
        return made[-1]

    yield make
    for each in made:
        each.close()


async def pieces(runner, prompt, own):
    return [piece async for update in runner.stream([(prompt, own)]) for _, piece in update]


async def settled(runner):
    while (load := (await runner.loads())["engine"]).num_running or load.num_waiting:
        await asyncio.sleep(0.01)
    return load


def wait(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


def test_replies_under_load_are_those_sent_alone(runner, tiny):
    async def together(made):
        return await asyncio.gather(*(pieces(made, prompt, params(temperature=1)) for prompt in PROMPTS * 4))

    expected = [output.token_ids for output in run(decoder("plain", tiny()), temperature=1)]
    replies = wait(together(runner(20, tiny(), max_batch=5)))
    assert [[id for piece in own for id in piece.token_ids] for own in replies] == expected * 4


def test_a_cancelled_request_is_freed_within_a_round_even_in_its_prefill(runner):
    async def cancel(made):
        engine = worker_of(made._decoder).engine
        async with aclosing(made.stream([([7] * 8000, params())])) as stream:
            await anext(stream)
            while not made._client.scheduler_stats.num_running:
                await asyncio.sleep(0.001)
        return await settled(made), engine.kv_cache_manager.num_cached_slots

    load, prefilled = wait(cancel(runner(method="plain", prefill_chunk=4)))
    assert load.num_used_slots == 0 and 0 < prefilled < 8000


def test_a_long_prompt_does_not_stall_a_stream(runner):
    async def race(made):
        async with aclosing(made.stream([([7], LONG)])) as short:
            await anext(short), await anext(short)
            [long] = await pieces(made, [9] * 4096, params(max_tokens=1))
            return [
                piece for _, piece in await anext(short) if long.metrics.start < piece.metrics.end < long.metrics.end
            ]

    assert len(wait(race(runner(method="plain", prefill_chunk=128)))) >= 4096 // 128 - 1


def test_a_caller_that_does_not_read_holds_up_no_one_and_keeps_no_place(runner):
    async def go(made):
        async with aclosing(made.stream([([7], params(max_tokens=300))])) as idle:
            await anext(idle)
            while made._taken:
                await asyncio.sleep(0.01)
            other = await pieces(made, [8], params())
            return other, [piece async for update in idle for _, piece in update]

    other, late = wait(go(runner(0, max_batch=1)))
    assert [len(own[-1].output.token_ids) for own in (other, late)] == [24, 300]


def test_excess_load_is_shed_until_there_is_room(runner):
    async def go(made):
        streams = [made.stream([([7], LONG)]) for _ in range(4)]
        for stream in streams[:3]:
            await anext(stream)
        with pytest.raises(OverloadedError):
            await anext(streams[3])
        for stream in streams:
            await stream.aclose()
        return await pieces(made, [7], params(n=5))  # more than the room, and so taken alone

    assert sum(piece.is_last for piece in wait(go(runner(1, max_batch=2)))) == 5


def test_a_dead_engine_fails_its_callers_and_shows_no_load(runner, monkeypatch):
    async def go(made):
        stream = made.stream([([7], LONG)])
        await anext(stream)
        monkeypatch.setattr(worker_of(made._decoder).engine, "step", lambda: 1 / 0)
        with pytest.raises(UnavailableError, match="division by zero"):
            [update async for update in stream]
        with pytest.raises(UnavailableError):
            await pieces(made, [7], params())
        return await made.loads()

    assert wait(go(runner())) == {}


def test_a_denoiser_shows_its_canvas_and_can_be_asked_to_decode_plainly(runner, tmp_path):
    async def both(made):
        return [await pieces(made, [7], params(max_tokens=8, trace=True, speculate=own)) for own in (True, False)]

    model = tiny_denoiser(tmp_path, "full")
    fast, plain = wait(both(runner(model=model, method="fast-dllm", options={"threshold": 0.0})))
    masks = [[piece.canvas.count(-1) for piece in own if piece.canvas] for own in (fast, plain)]
    assert masks == [[0], [7, 6, 5, 4, 3, 2, 1, 0]]
    assert plain[-1].output.token_ids == run(decoder("plain", model), [[7]], max_tokens=8)[0].token_ids
