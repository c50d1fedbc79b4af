"""Structured output, tool calls and reasoning, in each way that models write them."""

import json
import shutil

import jsonschema
import openai
import pytest
from transformers import AutoTokenizer

from outrider.platform.config import DecoderConfig
from outrider.platform.sampling.grammar import compile_grammar
from outrider.serve.backend import ServedModel
from outrider.serve.openai import create_app
from tests.support.http_server import running_engines, serve_asgi
from tests.support.openai_client import HELLO, ScriptedBackend, ValidatingClient, uses_completions

pytestmark = uses_completions

THINKING = "{% if think == 'on' %}<think>\n{% elif think == 'off' %}<think></think>\n{% endif %}"
HERMES = '<tool_call>\n{"name": "NAME", "arguments": ARGS}\n</tool_call>'
# For each format: the text of a call, the text between two calls, and the plain and the special added tokens.
FORMATS = {
    "fallback": (HERMES, "\n", [], []),
    "qwen": (HERMES, "\n", ["<think>", "</think>", "<tool_call>", "</tool_call>"], []),
    "hidden": (HERMES, "\n", [], ["<think>", "</think>", "<tool_call>", "</tool_call>"]),
    "llama": ('{"name": "NAME", "parameters": ARGS}', None, [], ["<|python_tag|>"]),
    "mistral": ('[TOOL_CALLS] [{"name": "NAME", "arguments": ARGS}]', ", ", [], ["[TOOL_CALLS]"]),
    "mistral-args": ("[TOOL_CALLS]NAME[ARGS]ARGS", "", [], ["[TOOL_CALLS]", "[ARGS]"]),
}
POINT = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "tag": {"$ref": "#/$defs/tag"}},
    "required": ["on", "tag"],
    "additionalProperties": False,
    "$defs": {"tag": {"type": "string", "maxLength": 8}},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "point", "schema": POINT}}
TOOLS = [
    {"type": "function", "function": {"name": "set", "description": "Sets it", "parameters": POINT, "strict": True}},
    {"type": "function", "function": {"name": "set_all", "strict": True}},
]
ARGUMENTS = json.dumps({"on": True, "tag": '"}\\é{'}, ensure_ascii=False)
each_format = pytest.mark.parametrize("name", FORMATS)


def written(format_name, *calls):
    form, between, *_ = FORMATS[format_name]
    texts = [arguments.join(form.replace("NAME", name).rsplit("ARGS", 1)) for name, arguments in calls]
    return (between or "").join(texts).replace("], [TOOL_CALLS] [", ", ")


def template(format_name):
    call = written(format_name, ("{{ c.function.name }}", "{{ c.function.arguments | tojson }}"))
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}CALLS\n{% endfor %}assistant:" + THINKING
    if format_name == "fallback":
        return turns.replace("CALLS", "")
    calls = "{% for c in m.tool_calls %}" + call + "{% endfor %}"
    return "{% if tools %}{{ tools | tojson }}{% endif %}" + turns.replace("CALLS", calls)


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    configs = {}
    for name, (_, _, plain, special) in FORMATS.items():
        folder = tmp_path_factory.mktemp(name)
        shutil.copytree(tiny(vocab_size=264, max_position_embeddings=2048), folder, dirs_exist_ok=True)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(plain)
        tokenizer.add_tokens(special, special_tokens=True)
        tokenizer.chat_template = template(name)
        tokenizer.save_pretrained(folder)
        configs[name] = DecoderConfig(str(folder), "prompt-lookup", threads=1, cache_tokens=4096)
    with running_engines(configs) as models:
        scripts = [
            ServedModel(f"{each.name}!", each.decoder, ScriptedBackend(each.decoder.tokenizer)) for each in models
        ]
        yield {each.name: each for each in (*models, *scripts)}


@pytest.fixture(scope="module")
def client(models):
    with serve_asgi(create_app(list(models.values()))) as url, ValidatingClient(url) as client:
        yield client


def parsed(reply):
    message = reply.choices[0].message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    assert len({call.id for call in message.tool_calls or ()}) == len(calls)
    assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
    return getattr(message, "reasoning", ""), message.content or "", calls


def allows(served, text):
    """Whether the grammar of the model's last request allows the text."""
    matcher = compile_grammar(served.decoder.config.model, served.backend.jobs[0][1].grammar).deep_copy()
    return matcher.consume_tokens(served.decoder.tokenizer.encode(text)) and matcher.is_accepting()


@each_format
def test_what_the_grammar_allows_is_read_alike_however_it_is_cut(client, models, name):
    served, one, two = models[f"{name}!"], [("set", ARGUMENTS)], [("set_all", "{}"), ("set", ARGUMENTS)]
    cases = [
        (None, "Just <b>text</b> {a} <tool \n", ("", "Just <b>text</b> {a} <tool \n", [])),
        (None, written(name, *one), ("", "", one)),
        (None, "<think>\nWell < so\n</think>\n\n" + written(name, *one), ("Well < so", "", one)),
        ("on", "Hm.\n</think>\n\nDone.", ("Hm.", "Done.", [])),
        ("off", "<thin air", ("", "<thin air", [])),
    ]
    if name == "llama":
        quoting = "Write " + written(name, *one)
        cases += [(None, "<|python_tag|>" + written(name, *one), ("", "", one)), (None, quoting, ("", quoting, []))]
    else:
        cases.append((None, "Let me see.\n" + written(name, *two), ("", "Let me see.", two)))
    for think, text, expected in cases:
        for ask, step in ((client.say, 1), (client.assemble, 1), (client.assemble, 7))[: 3 if expected[2] else 2]:
            served.backend.play(text, step)
            reply = ask(served.name, tools=TOOLS, extra_body={"chat_template_kwargs": {"think": think}})
            assert parsed(reply) == expected
        assert allows(served, text), text


@each_format
def test_the_grammar_holds_a_reply_to_what_was_asked(client, models, name):
    served = models[f"{name}!"]
    good, other = written(name, ("set", ARGUMENTS)), written(name, ("set_all", "{}"))
    wrong = [written(name, call) for call in (("sets", "{}"), ("set", "{}"), ("set_all", '{"a": 1}'))]
    twice, thought = written(name, ("set", ARGUMENTS), ("set_all", "{}")), "<think>a</think>\n"
    named = {"type": "function", "function": {"name": "set"}}
    cases = [
        ({}, [good, other, "text"], [*wrong, thought + wrong[0]]),
        ({"tool_choice": "required"}, [good, other, thought + good], [*wrong, "text", ""]),
        ({"tool_choice": named}, [good], [other, twice, "text"]),
        ({"parallel_tool_calls": False}, [good], [twice]),
        ({"tool_choice": "none", "response_format": FORMAT}, [ARGUMENTS, thought + ARGUMENTS], [good, "{}", thought]),
        ({"tool_choice": "none", "response_format": {"type": "json_object"}}, ['{"a": [1, {}]}'], ["[]", "{    }"]),
    ]
    if name != "llama":
        cases.append(({"response_format": FORMAT}, [ARGUMENTS, twice, thought + good], ["text", "{}"]))
    for fields, allowed, refused in cases:
        client.say(served.name, tools=TOOLS, **fields)
        assert [text for text in allowed + refused if allows(served, text)] == allowed, fields


def test_a_marker_that_is_a_token_cannot_be_spelt_out(client, models):
    served = models["qwen!"]
    client.say(served.name, response_format=FORMAT, extra_body={"chat_template_kwargs": {"think": "on"}})
    matcher = compile_grammar(served.decoder.config.model, served.backend.jobs[0][1].grammar).deep_copy()
    letters = [id for letter in "so </think>" for id in served.decoder.tokenizer.encode(letter)]
    assert matcher.validate_tokens(letters) == len(letters) - 1


@each_format
def test_a_random_model_makes_valid_calls_and_speculation_changes_none(client, name):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1, "n": 4}
    extra = {"chat_template_kwargs": {"think": "off"}, "stats": True}
    replies = [client.say(name, extra_body=extra | {"speculate": each}, **fields) for each in (True, False)]
    drafted, plain = ([choice.message.tool_calls[0].function for choice in each.choices] for each in replies)
    assert drafted == plain
    for function, choice in zip(drafted, replies[0].choices, strict=True):
        jsonschema.validate(json.loads(function.arguments), POINT if function.name == "set" else {"const": {}})
        assert choice.finish_reason == "tool_calls" and choice.stats["accepted"]


def test_the_schema_starts_where_the_reasoning_ends(client, models):
    (end,) = models["qwen"].decoder.tokenizer.encode("</think>")
    extra = {"chat_template_kwargs": {"think": "on"}, "trace": True}
    chunks = client.say("qwen", response_format=FORMAT, logit_bias={end: 3}, seed=0, stream=True, extra_body=extra)
    choices = [chunk.choices[0] for chunk in chunks]
    assert any(getattr(choice.delta, "reasoning", "") for choice in choices)
    jsonschema.validate(json.loads("".join(choice.delta.content or "" for choice in choices)), POINT)
    assert "forced" in {token["source"] for choice in choices for token in choice.trace["tokens"]}
    text = client.completions.create(model="qwen", prompt="a", max_tokens=200, extra_body={"response_format": FORMAT})
    jsonschema.validate(json.loads(text.choices[0].text), POINT)


def test_a_call_that_is_cut_short_is_not_reported_as_made(client):
    fields = {"tools": TOOLS[:1], "tool_choice": "required", "extra_body": {"chat_template_kwargs": {"think": "off"}}}
    for cut, reason in (({"max_tokens": 36}, "length"), ({"stop": '"tag"'}, "stop")):
        (choice,) = client.say("qwen", **cut, **fields).choices
        assert choice.finish_reason == reason and choice.message.tool_calls[0].function.arguments.startswith('{"on"')


@each_format
def test_tools_calls_and_results_reach_the_prompt(client, models, name):
    served = models[f"{name}!"]
    served.backend.play(call := written(name, ("set", ARGUMENTS)))
    message = client.say(served.name, tools=TOOLS).choices[0].message
    assert message.content is None
    history = [*HELLO, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "RESULT"}]
    for choice in ("auto", "none"):
        client.say(served.name, history, tools=TOOLS, tool_choice=choice)
        prompt = served.decoder.tokenizer.decode_with_special_tokens(served.backend.jobs[0][0])
        assert call in prompt and ("Sets it" in prompt) == (choice == "auto")
        assert ("user: <tool_response>\nRESULT" if name == "fallback" else "tool: RESULT") in prompt


def test_a_keyword_that_cannot_be_enforced_is_refused_unless_the_tool_is_not_strict(client):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tool = {"name": "f", "parameters": schema}
    client.say("qwen!", tools=[{"type": "function", "function": tool}])
    for fields in (
        {"tools": [{"type": "function", "function": tool | {"strict": True}}]},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}},
    ):
        with pytest.raises(openai.BadRequestError, match="uniqueItems") as refusal:
            client.say("qwen!", **fields)
        assert [refusal.value.param] == list(fields)
