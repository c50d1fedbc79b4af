"""What a server's requests ask of every method: grammars, scored prompts, no speculation, and privacy."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider import InputError
from outrider.pipelines.registry.method import find_method
from outrider.platform.prompts import Prompt
from tests.support.decoders import (
    LETTERS,
    PROMPTS,
    assert_nothing_held,
    decoder,
    drafter_of,
    params,
    plain_outputs,
    replies,
    run,
    total,
)

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^[a-d]{3,9}$"}, "count": {"enum": [1, 22, 333]}},
    "required": ["name", "count"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
JSON = {"grammar": f"start: %json {json.dumps(SCHEMA)}", "ignore_eos": False, "max_tokens": 64}


def scores(outputs):
    return [value for output in outputs for each in output.logprobs for value in (each.logprob, *each.top.values())]


@pytest.mark.parametrize("backend", ["c", "torch"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_grammar_holds_and_stays_exact(method, tiny, backend, temperature):
    models, asked = (tiny(), tiny(blur=0.05)), JSON | {"temperature": temperature, "logprobs": 1}
    expected = plain_outputs(*models, backend=backend, **asked)
    for output in expected:
        assert output.finish_reason == "stop" and output.stats.drafted == 0
        assert re.fullmatch(r'\{"name":"[a-d]{3,9}","count":(1|22|333)\}', output.text)
    made = decoder(method.name, *models, backend=backend)
    outputs = run(made, **asked)
    assert replies(outputs) == replies(expected)
    if backend == "c":
        assert [output.logprobs for output in outputs] == [output.logprobs for output in expected]
    else:  # torch rounds a row differently in a batch of another size
        assert scores(outputs) == pytest.approx(scores(expected), abs=1e-3)
    assert_nothing_held(made)


def test_forced_tokens_are_drafted_even_by_a_useless_drafter(method, tiny):
    made, text = decoder(method.name, tiny(), tiny(seed=1)), "each of these bytes is forced"
    job = [7], params(grammar=f'start: "{text}" /[ab]/', ignore_eos=False, max_tokens=64)
    pieces = [piece for _, piece in made.stream([job])]
    assert pieces[-1].output.text[:-1] == text
    forced = sum(len(piece.metrics.forced) for piece in pieces)
    assert forced >= len(text) - 4 if method.has_drafter else not forced
    if not method.has_drafter or method is find_method("spd"):  # a pipeline commits one token in each cycle
        assert len(pieces) == len(text) + 2
    else:  # a drafter that runs ahead of the target has its tokens judged a few at a time
        assert len(pieces) <= (len(text) if method.default_requirements.concurrent else 5)


def test_a_grammar_can_start_inside_a_draft(method, tiny):
    asked = JSON | {"grammar": f'start: /[a-d]{{9,12}}/ "</t>" %json {json.dumps(SCHEMA)}', "temperature": 1}
    expected = plain_outputs(tiny(), **asked)
    assert all(json.loads(output.text.partition("</t>")[2]).keys() == {"name", "count"} for output in expected)
    assert replies(run(decoder(method.name, tiny(), tiny()), **asked)) == replies(expected)


def test_a_grammar_that_cannot_be_rolled_back_stays_exact(tiny):
    asked = JSON | {"grammar": 'start: word "!" word\nword[max_tokens=5]: /[a-d]+/', "logit_bias": LETTERS}
    outputs = run(decoder("opt-tree", tiny(), tiny(blur=0.05)), **asked)
    assert replies(outputs) == replies(run(decoder("plain", tiny()), **asked))
    assert 0 < total(outputs, "accepted") < total(outputs, "drafted")


def test_rejection_sampling_keeps_to_a_grammar(tiny):
    made = decoder("saguaro", tiny(), tiny(seed=1), {"rule": "rejection"})
    names = {json.loads(output.text)["name"] for output in run(made, **JSON, temperature=1, n=4)}
    assert len(names) > 6 and all(re.fullmatch("[a-d]{3,9}", name) for name in names)


def test_a_grammar_survives_preemption(tiny):
    outputs = run(decoder("speculative", tiny(), tiny(), cache_tokens=80), **JSON, temperature=1, n=2)
    assert total(outputs, "preemptions")
    assert replies(outputs) == replies(run(decoder("plain", tiny()), **JSON, temperature=1, n=2))


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [("start: missing", "missing"), ('start: %json {"type": "nope"}', "nope"), ("start: /(/", "regex"), ("", "Empty")],
)
def test_a_bad_grammar_is_refused_by_its_cause(tiny, grammar, cause):
    with pytest.raises(InputError, match=f"(?s)grammar.*{cause}"):
        decoder("plain", tiny()).make_job(Prompt(0, "", token_ids=[7]), params(grammar=grammar, ignore_eos=False))


@pytest.mark.parametrize("chunk", [1, 5, 256])
def test_a_prompt_is_scored_as_transformers_scores_it(method, tiny, chunk):
    made = decoder(method.name, tiny(), tiny(), prefill_chunk=chunk)
    reference = AutoModelForCausalLM.from_pretrained(tiny())
    unscored = run(made, max_tokens=3)  # and now the prompts are cached
    outputs = run(made, max_tokens=3, prompt_logprobs=2, logprobs=0)
    assert replies(outputs) == replies(unscored) and unscored[0].prompt_logprobs is None
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        with torch.no_grad():
            rows = reference(torch.tensor([prompt + output.token_ids])).logits[0].log_softmax(-1)
        expected = [float(row[token]) for row, token in zip(rows, prompt[1:] + output.token_ids, strict=False)]
        scored = [*output.prompt_logprobs, *output.logprobs]
        assert [each.logprob for each in scored] == pytest.approx(expected, abs=1e-3)
        assert [list(each.top) for each in output.prompt_logprobs] == rows[: len(prompt) - 1].topk(2).indices.tolist()


def test_a_request_can_go_without_speculation_beside_one_that_has_it(method, tiny):
    made = decoder(method.name, tiny(), tiny())
    plain, usual = made.outputs([(PROMPTS[0], params(logit_bias=LETTERS, speculate=own)) for own in (False, True)])
    assert plain.token_ids == usual.token_ids
    assert (plain.stats.drafted, plain.stats.target_passes) == (0, 24)
    assert bool(usual.stats.drafted) == bool(method.has_drafter)
    assert_nothing_held(made)


def test_one_tenant_gains_nothing_from_the_text_of_another(method, tiny):
    def counts(salt):
        [output] = run(made, PROMPTS[:1], cache_salt=salt, temperature=1)
        return output.stats.cached_tokens, output.stats.accepted, output.stats.drafted

    made = decoder(method.name, tiny(), tiny(blur=0.05))
    first, again, others = counts("a"), counts("a"), [counts("b"), counts(None), counts("")]
    assert again[0] == len(PROMPTS[0]) - 1 and [own[0] for own in (first, *others)] == [0] * 4
    if method.name in ("suffix-decoding", "token-recycling"):
        assert again[1] > first[1] and others == [first] * 3


def test_the_draft_model_keeps_prefixes_apart_too(tiny):
    made = decoder("speculative", tiny(), tiny())
    table, num_cached = drafter_of(made).expander.kv_cache.allocator, []
    for salt in ("a", "a", "b"):
        run(made, PROMPTS[:1], cache_salt=salt)
        num_cached.append(table.num_cached)
    assert num_cached == [num_cached[0], num_cached[0], 2 * num_cached[0]]


def test_a_long_chain_of_references_does_not_overflow_the_stack(tiny):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(20_000)} | {"20000": {"const": 1}}
    grammar = f"start: %json {json.dumps({'$ref': '#/$defs/0', '$defs': links})}"
    assert run(decoder("plain", tiny()), [[7]], grammar=grammar, ignore_eos=False)[0].text == "1"
