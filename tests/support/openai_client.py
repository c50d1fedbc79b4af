"""A client that checks every reply against OpenAI's schema, and a backend with a scripted reply."""

import asyncio
import json
import threading
from functools import cache

import httpx2
import pytest
from jsonschema import Draft202012Validator
from openai import OpenAI, types
from openai.types import chat

from outrider.pipelines.engine.outputs import Output, Piece, SchedulerStats, Stats
from outrider.platform.text.detokenizer import IncrementalDetokenizer
from tests.support.paths import SHARED_DATA

HELLO = [{"role": "user", "content": "hello"}]
SCHEMAS = {
    "chat.completion": "CreateChatCompletionResponse",
    "chat.completion.chunk": "CreateChatCompletionStreamResponse",
    "text_completion": "CreateCompletionResponse",
    "list": "ListModelsResponse",
    "model": "Model",
}
CLIENT_TYPES = {
    "chat.completion": chat.ChatCompletion,
    "chat.completion.chunk": chat.ChatCompletionChunk,
    "model": types.Model,
}


def nullable(node):
    if isinstance(node, list):
        return [nullable(item) for item in node]
    if not isinstance(node, dict):
        return node
    converted = {key: nullable(value) for key, value in node.items()}
    return {"anyOf": [converted, {"type": "null"}]} if node.get("nullable") is True else converted


@cache
def validator(name):
    if not (path := SHARED_DATA / "openai_api.json").exists():
        return None
    components = json.loads(path.read_text())["components"]
    # OpenAI's own replies have nulls here, which its schema forgets: mid-stream, and for a prompt's first token.
    completion = components["schemas"]["CreateCompletionResponse"]["properties"]
    choice, completion["usage"]["nullable"] = completion["choices"]["items"]["properties"], True
    lists = choice["logprobs"]["anyOf"][0]["properties"]
    for node in (choice["finish_reason"], lists["token_logprobs"]["items"], lists["top_logprobs"]["items"]):
        node["nullable"] = True
    return Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": nullable(components)})


def without_documented_nulls(completion):
    """As in `validator`: the client's types forget them too."""

    def filled(choice):
        scores = choice["logprobs"]
        lists = scores and {name: [each for each in scores[name] if each is not None] for name in scores}
        return choice | {"finish_reason": choice["finish_reason"] or "stop", "logprobs": lists}

    return completion | {"choices": list(map(filled, completion["choices"]))}


def check_with_client_types(reply):
    """The official client's types are generated from OpenAI's schema, though the client itself validates nothing."""
    match reply.get("object"):
        case _ if "error" in reply:
            types.ErrorObject.model_validate(reply["error"], strict=True)
        case "list":
            for model in reply["data"]:
                types.Model.model_validate(model, strict=True)
        case "text_completion":
            types.Completion.model_validate(without_documented_nulls(reply), strict=True)
        case str(kind):
            CLIENT_TYPES[kind].model_validate(reply, strict=True)


def validated(reply):
    """Checks a reply against the client's types, and also against the stricter schema where its file is at hand."""
    check_with_client_types(reply)
    name = "ErrorResponse" if "error" in reply else SCHEMAS.get(reply.get("object"))
    if name and validator(name):
        validator(name).validate(reply)
    return reply


needs_schema = pytest.mark.skipif(not (SHARED_DATA / "openai_api.json").exists(), reason="needs openai_api.json")

uses_completions = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # as the client calls the route


def events(text):
    assert text.endswith("\n\n") and text.isascii()
    data = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
    return [each if each == "[DONE]" else validated(json.loads(each)) for each in data]


class ValidatingClient(OpenAI):
    """The official client. It reads each reply whole, so that it can be checked first."""

    def __init__(self, url, key="none"):
        self.http = httpx2.Client(base_url=url, trust_env=False, timeout=60, event_hooks={"response": [self._check]})
        super().__init__(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=self.http)

    def say(self, model, messages=HELLO, **fields):
        return self.chat.completions.create(model=model, messages=messages, **fields)

    def assemble(self, model, messages=HELLO, **fields):
        """The reply that the client puts together from a stream."""
        with self.chat.completions.stream(model=model, messages=messages, **fields) as stream:
            for _ in stream:
                pass
            return stream.current_completion_snapshot

    @staticmethod
    def _check(response):
        response.read()
        if response.headers["content-type"].startswith("text/event-stream"):
            events(response.text)
        elif response.headers["content-type"] == "application/json":
            validated(response.json())


class ScriptedBackend:
    """Streams `text`, `step` tokens at a time. `ending` replaces the normal finish: an error, a piece or "hang"."""

    def __init__(self, tokenizer):
        self.tokenizer, self.opened, self.closed = tokenizer, threading.Event(), threading.Event()
        self.play("")

    def play(self, text, step=1, ending=None, refusal=None):
        self.text, self.step, self.ending, self.refusal, self.jobs = text, step, ending, refusal, None
        self.opened.clear()
        self.closed.clear()

    async def scheduler_stats(self):
        return {} if self.refusal else {"script": SchedulerStats(0, 0, 0, 1)}

    async def stream(self, jobs):
        if self.refusal:
            raise self.refusal
        self.jobs, prompt, ids = jobs, jobs[0][0], self.tokenizer.encode(self.text, False)
        texts = list(map(IncrementalDetokenizer(self.tokenizer.decode, prompt, ()).push, ids))
        try:
            self.opened.set()
            yield []
            for at in range(0, len(ids), self.step):
                yield [(0, Piece(0, "".join(texts[at : at + self.step]), ids[at : at + self.step]))]
            if self.ending == "hang":
                await asyncio.Event().wait()
            if isinstance(self.ending, Exception):
                raise self.ending
            output = Output("".join(texts), ids, "stop", Stats(), len(prompt), 0, 0, None)
            yield [(0, self.ending or Piece(0, output=output))]
        finally:
            self.closed.set()
