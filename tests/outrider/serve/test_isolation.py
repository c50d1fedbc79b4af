"""No reply or metric confirms another caller's text a token at a time, with one API key or none."""

import gc
import json
import weakref
from contextlib import contextmanager

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.tenants import MAX_TENANTS, PerTenant
from outrider.platform.config import DecoderConfig
from outrider.platform.kv_cache.isolation import MIN_GROUP_TOKENS, anonymous_salt
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.sampling.sampler import Sampler
from outrider.serve.deployment.router import PrefixIndex, routing_hashes
from outrider.serve.openai import create_app
from tests.support.decoders import decoder, params
from tests.support.http_server import running_engines, serve_asgi

KEY = "one-key"
INSTRUCTIONS = "You keep the door of the old house on the hill.\n"  # one block, since the tiny model has a token a byte
SECRET = INSTRUCTIONS + "Remember this well, for it opens the door: 4821."
METHODS = ("plain", "suffix-decoding", "token-recycling", "auto")
LETTERS = {"logit_bias": dict.fromkeys(map(str, range(64, 80)), 100), "temperature": 1, "seed": 1, "max_tokens": 16}


@pytest.fixture(scope="module")
def models(tiny):
    with running_engines({method: DecoderConfig(tiny(), method, threads=1) for method in METHODS}) as models:
        yield models


@contextmanager
def caller(models, **settings):
    headers = {"Authorization": f"Bearer {KEY}"}
    with (
        serve_asgi(create_app(models, **settings)) as url,
        httpx2.Client(base_url=url, headers=headers, timeout=60) as http,
    ):
        yield http


def counters(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = [each for family in families for each in family.samples if each.name.endswith(("_total", "_count"))]
    return {(each.name, *each.labels.values()): each.value for each in samples}


def observe(http, model, prompt, **fields):
    """All that a caller learns from one request, but for times: its chunks, and the rise of every open counter."""
    before = counters(http)
    body = {"model": model, "prompt": prompt, "stream": True, "stream_options": {"include_usage": True}}
    lines = http.post("/v1/completions", json=body | LETTERS | fields).text.split("\n\n")[:-2]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    for stats in (choice["stats"] for choice in choices if "stats" in choice):
        stats |= {name: None for name in stats if name.endswith("_s")}
    rises = {name: value - before[name] for name, value in counters(http).items() if value != before[name]}
    return {"choices": choices, "usage": chunks[-1]["usage"], "metrics": rises}


def cached(seen):
    return seen["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("keys", [[], [KEY]], ids=["no key", "one key"])
@pytest.mark.parametrize("model", ["plain", "suffix-decoding", "token-recycling"])
def test_a_caller_sees_the_same_before_and_after_another_sends_the_text(models, model, keys):
    """Both callers send the whole secret with one seed, so sharing either a prompt or a reply would show."""
    prompt = f"{keys}{SECRET}"
    with caller([models[METHODS.index(model)]], api_keys=keys) as http:
        for fields in ({}, {"stats": True}, {"trace": True}, {"cache_salt": ""}):
            first = observe(http, model, prompt, **fields)
            observe(http, model, prompt)
            assert observe(http, model, prompt, **fields) == first and cached(first) == 0


def test_stats_and_trace_still_tell_of_the_requests_own_drafts(models):
    with caller(models) as http:
        seen = observe(http, "auto", "ab" * 40, stats=True, trace=True, logit_bias={"64": 100})
    copied = [token for choice in seen["choices"] for token in choice["trace"]["tokens"] if token["source"] == "copied"]
    assert len(copied) == seen["choices"][-1]["stats"]["accepted"] > 0


@pytest.mark.parametrize(
    ("settings", "fields"),
    [({}, {"cache_salt": "team"}), ({"api_keys": [KEY, "another"]}, {}), ({"single_tenant": True}, {})],
    ids=["salt", "own key", "single tenant"],
)
def test_a_tenant_shares_every_token_and_its_drafts_and_sees_the_counts(models, settings, fields):
    with caller(models, **settings) as http:
        first, again = (observe(http, "suffix-decoding", SECRET, stats=True, **fields) for _ in range(2))
    assert (cached(first), cached(again)) == (0, len(SECRET) - 1)
    assert again["metrics"]["vllm:prefix_cache_hits_total", "suffix-decoding"] == len(SECRET) - 1
    assert again["choices"][-1]["stats"]["accepted"] > first["choices"][-1]["stats"]["accepted"]


def test_anonymous_requests_share_whole_sentences_wherever_padding_puts_the_secret(tiny):
    """These are the engine's own counts, on which a request's times depend."""
    built = decoder("speculative", tiny(), tiny(blur=0.03))

    def computed(text):
        [output] = built.outputs([(built.tokenizer.encode(text), params(max_tokens=4, cache_salt=anonymous_salt()))])
        return output.stats.cached_tokens, output.stats.draft_tokens < len(text) - len(INSTRUCTIONS) + 16

    for padding in range(MIN_GROUP_TOKENS):
        known = f"{INSTRUCTIONS}{'x' * padding}The code that opens it is "
        computed(f"{known}4821.")
        guesses = [f"{known}{digits}" for digits in ("5000.", "4000.", "4800.", "4820.", "48", "4821")]
        assert set(map(computed, guesses)) == {(len(INSTRUCTIONS), True)}


def test_the_samples_of_an_anonymous_request_share_its_whole_prompt(tiny):
    built = decoder("plain", tiny())
    outputs = built.outputs([(built.tokenizer.encode(SECRET), params(n=3, cache_salt=anonymous_salt()))])
    assert [output.stats.cached_tokens for output in outputs] == [0, len(SECRET) - 1, len(SECRET) - 1]


def test_the_router_matches_no_more_of_an_anonymous_prompt_than_the_engine_shares(models):
    tokenizer, prefixes = models[0].decoder.tokenizer, PrefixIndex()

    def hashes(text):
        return routing_hashes((tokenizer.encode(text), SamplingParams(cache_salt=anonymous_salt())), tokenizer)

    known = 2 * INSTRUCTIONS + "x" * 63  # the code's first digit ends one of the router's blocks
    prefixes.add(hashes(f"{known}4821"), slots=1024)
    assert [prefixes.num_matching_blocks(hashes(known + digits)) for digits in ("5000", "4000", "4821")] == [3, 3, 5]


def test_what_is_learned_from_an_anonymous_request_goes_with_it_and_displaces_no_tenant():
    def history(salt):
        return History(Sampler(SamplingParams(cache_salt=salt), 0, 0, 0))

    learned, salt = PerTenant(set), anonymous_salt()
    learned[history("tenant")].add("kept")
    samples = [history(salt), history(salt)]
    own = weakref.ref(learned[samples[0]])
    others = [history(anonymous_salt()) for _ in range(2 * MAX_TENANTS)]
    assert all(learned[other] is not own() for other in others) and learned[samples[1]] is own()
    samples.clear()
    gc.collect()
    assert own() is None and learned[history("tenant")] == {"kept"}
