"""Large requests and replies: their work is done in small parts on a thread, and ends when the client leaves."""

import asyncio
import json
import socket
import threading
import tracemalloc

import pytest

from outrider.platform.config import DecoderConfig
from outrider.platform.core.cancellation import Cancelled
from outrider.platform.core.errors import InputError
from outrider.platform.requests.limits import RequestLimits
from outrider.platform.text import long_text
from outrider.serve.openai import create_app, json_response, reply
from outrider.serve.openai.app import parse_json_object
from outrider.serve.openai.threads import run_in_thread
from tests.support.deployed_server import until
from tests.support.http_server import running_engines, serve_asgi
from tests.support.openai_client import HELLO, ValidatingClient, events

TEXT = "Ünïcödé, 漢字 and 🙂 in a long text.\n" * 3000


@pytest.fixture(scope="module")
def models(tiny):
    with running_engines({"tiny": DecoderConfig(tiny(), "plain", threads=1)}) as models:
        yield models


@pytest.fixture(scope="module")
def client(models):
    with serve_asgi(create_app(models)) as url, ValidatingClient(url) as client:
        yield client


def test_a_long_text_is_tokenised_a_window_at_a_time_and_comes_back_whole(client, models, monkeypatch):
    widths, encode = [], long_text._encode
    monkeypatch.setattr(long_text, "_encode", lambda *args: widths.append(args[3] - args[2]) or encode(*args))
    answer = client.http.post("/tokenize", json={"prompt": TEXT})
    assert answer.json()["tokens"] == models[0].decoder.checkpoint.hf_tokenizer.encode(TEXT)
    assert max(widths) == long_text.WINDOW_CHARS and answer.headers["transfer-encoding"] == "chunked"
    assert client.http.post("/detokenize", json={"tokens": answer.json()["tokens"]}).json() == {"prompt": TEXT}
    assert "content-length" in client.http.post("/tokenize", json={"prompt": "short"}).headers


def test_tokenising_stops_when_its_client_leaves(client, monkeypatch):
    started, stopped, check = threading.Event(), threading.Event(), long_text.raise_if_cancelled

    def wait_to_be_cancelled():
        started.set()
        try:
            until(check, 30)
        except Cancelled:
            stopped.set()
            raise

    monkeypatch.setattr(long_text, "raise_if_cancelled", wait_to_be_cancelled)
    body = json.dumps({"prompt": TEXT})
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=30) as connection:
        connection.sendall(f"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        assert started.wait(30)
        assert client.say("tiny", max_tokens=1).choices and not stopped.is_set()
    assert stopped.wait(30)


def test_large_requests_take_turns_and_one_that_is_cancelled_in_the_queue_never_starts():
    async def scenario():
        release, ran = threading.Event(), []
        first, second, third = (
            asyncio.ensure_future(run_in_thread(work, 2 << 20))
            for work in (release.wait, lambda: ran.append("second"), lambda: ran.append("third"))
        )
        await run_in_thread(lambda: ran.append("smaller"), 1 << 17)
        second.cancel()
        await asyncio.wait([second])
        release.set()
        await asyncio.gather(first, third)
        return ran

    assert asyncio.run(scenario()) == ["smaller", "third"]


def test_a_body_of_very_many_containers_is_refused_unparsed_but_brackets_in_text_do_not_count():
    limits, count = RequestLimits(json_values=1000), 100_000
    body = b'{"a": "\\\\", "b": [%s[]]}' % (b"[]," * count)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"100,003 JSON containers or keys.*limits\.json_values"):
            parse_json_object(body, limits)
        assert tracemalloc.get_traced_memory()[1] < 10 * len(body)
    finally:
        tracemalloc.stop()
    code = {"prompt": '\\"{[:' * count}
    assert parse_json_object(json.dumps(code).encode(), limits) == code


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": ["é" * 20, "b"], "echo": True, "logprobs": 2}),
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 2}),
    ],
)
def test_a_reply_that_is_written_in_parts_is_the_same(client, monkeypatch, path, fields, stream):
    def choices():
        body = fields | {
            "n": 2,
            "seed": 1,
            "max_tokens": 8,
            "stream": stream,
            "stream_options": {"include_usage": True},
        }
        answer = client.http.post(path, json=body)
        chunks = events(answer.text)[:-1] if stream else [answer.json()]
        found = [choice for chunk in chunks for choice in chunk["choices"]]
        return sorted(found, key=lambda choice: choice["index"]), chunks[-1]["usage"]

    whole = choices()
    monkeypatch.setattr(reply, "_LARGE_TOKENS", 0)
    monkeypatch.setattr(json_response, "_ITEMS", 3)
    monkeypatch.setattr(json_response, "_BATCH_BYTES", 100)
    assert choices() == whole and whole[1]["completion_tokens"] > 0
