"""The routes over real engines, through the official client."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.outputs import TokenLogprob
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.prompts import Prompt
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.text.tokenizer import Tokenizer
from outrider.serve.openai.logprobs import chat_logprobs, text_logprobs
from outrider.tuning.verify.tiny_models import END_ID, tiny_denoiser
from tests.conftest import SMOL
from tests.support.http_server import serving
from tests.support.lm_eval_tasks import QUESTIONS, private_datasets, write_task  # noqa: F401
from tests.support.openai_client import HELLO, ValidatingClient, needs_schema, uses_completions, validated

pytestmark = uses_completions

LONG = {"ignore_eos": True}


@pytest.fixture(scope="module")
def url(tiny):
    configs = {
        "plain": DecoderConfig(tiny(), "plain", threads=1),
        "org/drafted": DecoderConfig(tiny(), "speculative", tiny(blur=0.03), threads=1),
        "copying": DecoderConfig(tiny(), "prompt-lookup", threads=1),
    }
    with serving(configs) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with ValidatingClient(url) as client:
        yield client


@pytest.fixture(scope="module")
def hf(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny()), AutoTokenizer.from_pretrained(tiny())


@needs_schema
def test_the_schema_check_can_fail(client):
    reply = client.say("plain", max_tokens=1).to_dict()
    del reply["choices"][0]["message"]["refusal"]
    with pytest.raises(Exception, match="refusal"):
        validated(reply)


def test_models_are_described(client):
    assert [model.id for model in client.models.list()] == ["plain", "org/drafted", "copying"]
    card = client.models.retrieve("org/drafted").to_dict()
    expected = {"max_model_len": 512, "method": "speculative", "chat": True, "diffusion": False, "infills": False}
    assert expected.items() <= card.items()
    assert client.http.get("/health").status_code == 200
    assert "<html" in client.http.get("/").text and "# TYPE" in client.http.get("/metrics").text


def test_a_greedy_chat_is_that_of_transformers(client, hf):
    model, tokenizer = hf
    ids = tokenizer.encode("user: hello\nassistant:")
    whole = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False, pad_token_id=END_ID)[0]
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    reply = client.say("org/drafted", parts, temperature=0, max_completion_tokens=12, max_tokens=3)
    assert reply.choices[0].message.content == tokenizer.decode(whole[len(ids) :], skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(ids), len(whole))
    assert client.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"] == ids


def test_samples_are_distinct_repeatable_and_the_same_streamed_or_speculated(client):
    fields = {"n": 3, "seed": 5, "max_tokens": 24, "logprobs": True, "top_logprobs": 2, "presence_penalty": 0.5}
    whole = client.say("plain", **fields)
    streamed = client.assemble("org/drafted", stream_options={"include_usage": True}, **fields)

    def facts(reply):
        return [(each.index, each.message.content, each.finish_reason) for each in reply.choices]

    assert facts(whole) == facts(streamed) and len({text for _, text, _ in facts(whole)}) == 3
    assert whole.usage.completion_tokens == streamed.usage.completion_tokens
    assert whole.usage.completion_tokens == sum(len(each.logprobs.content) for each in whole.choices)
    chunks = client.say("org/drafted", stream=True, **fields)
    entries = [entry for chunk in chunks if chunk.choices[0].index == 2 for entry in chunk.choices[0].logprobs.content]
    assert entries == whole.choices[2].logprobs.content and all(len(each.top_logprobs) == 2 for each in entries)
    data = b"".join(bytes(entry.bytes) for entry in entries if entry.token != "<end>")
    assert data.decode(errors="replace") == whole.choices[2].message.content


def test_every_form_of_prompt_gets_its_own_choices(client, hf):
    texts = ["one", "two two"]
    ids = [hf[1].encode(text) for text in texts]

    def complete(prompt, **fields):
        return client.completions.create(model="plain", prompt=prompt, seed=1, n=2, extra_body=LONG, **fields)

    alone = [choice.text for prompt in (texts[0], ids[1]) for choice in complete(prompt).choices]
    for reply in (complete(texts), complete(ids)):
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10, 4 * 16)
    joined = [""] * 4
    for chunk in complete(texts, stream=True):
        joined[chunk.choices[0].index] += chunk.choices[0].text
    assert joined == alone


def test_a_stop_string_never_leaks(client, hf):
    letters = dict.fromkeys(map(str, hf[1].encode("abcdefgh")), 100)
    fields = {"seed": 2, "max_tokens": 30, "logit_bias": letters}
    text = client.say("plain", **fields).choices[0].message.content
    assert len(text) == 30 and set(text) <= set("abcdefgh")
    stops = [*"VWXYZ", text[11:15]]
    for reply in (client.say("org/drafted", stop=stops, **fields), client.assemble("copying", stop=stops, **fields)):
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (text.split(stops[-1])[0], "stop")


@pytest.mark.parametrize(
    "field",
    [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}, {"repetition_penalty": 9}, {"frequency_penalty": 2}, {"seed": 4}],
)
def test_a_sampling_field_changes_the_reply(client, field):
    usual, changed = (client.say("plain", max_tokens=80, extra_body=LONG | {"seed": 3} | each) for each in ({}, field))
    assert usual.choices[0].message.content != changed.choices[0].message.content


def test_echo_scores_every_token_as_transformers_does(client, hf):
    model, tokenizer = hf
    ids = tokenizer.encode(prompt := "café au<end> lait")
    with torch.no_grad():
        truth = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    fields = {"model": "org/drafted", "echo": True, "logprobs": 1, "temperature": 0}
    for given, length in ((prompt, 0), (ids, 1), (ids, 1)):  # the last finds its prompt in the cache
        (choice,) = client.completions.create(prompt=given, max_tokens=length, **fields).choices
        scores = choice.logprobs
        assert choice.text.startswith(prompt) and len(scores.tokens) == len(ids) + length
        assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
        expected = [*truth[range(len(ids) - 1), ids[1:]].tolist(), truth[-1].max().item()][: len(ids) - 1 + length]
        assert scores.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
        assert scores.text_offset[:10] == [0, 1, 2, 3, 3, 4, 5, 6, 7, 12]
    assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())
    (chunk,) = client.completions.create(prompt=ids, max_tokens=1, stream=True, **fields)
    assert chunk.choices[0] == choice
    (ended,) = client.completions.create(prompt=ids, max_tokens=1, logit_bias={str(END_ID): 100}, **fields).choices
    assert ended.logprobs.tokens[len(ids) :] == ["<end>"]


def test_logprobs_are_finite_and_the_best_of_a_label_stays(tiny):
    tokenizer = Tokenizer(Checkpoint(tiny(vocab_size=260)))  # the ids past 256 all print as nothing
    scores = [TokenLogprob(float("-inf"), {258: -2.0, 257: -1.0})]
    assert text_logprobs(tokenizer, [259], scores, [0])["top_logprobs"] == [{"": -1.0}]
    assert chat_logprobs(tokenizer, [259], scores)["content"][0]["logprob"] == -9999


def test_what_guidellm_sends_gets_exactly_its_length_with_running_usage(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"stop": None, "logit_bias": {str(END_ID): 4}, "max_completion_tokens": 40, "extra_body": LONG}
    *chunks, last = client.say("org/drafted", stream=True, stream_options=options, **fields)
    *counts, at_finish = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(set(counts)) and counts[:2] == [0, 1] and at_finish == last.usage.completion_tokens == 40
    assert last.choices == [] and [chunk.choices[0].finish_reason for chunk in chunks if chunk.choices][-1] == "length"


def test_a_chat_runs_to_max_model_len_unless_told_otherwise(client):
    for fields in ({}, {"max_tokens": 10**30, "top_k": 10**30}):
        reply = client.say("plain", [{"role": "user", "content": "x" * 480}], extra_body=LONG | fields)
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


@pytest.mark.parametrize(("model", "source"), [("org/drafted", "draft"), ("copying", "copied")])
def test_a_trace_says_where_each_token_came_from(client, hf, model, source):
    def choices(**extra):
        fields = {"logit_bias": dict.fromkeys(map(str, hf[1].encode("ab")), 100), "temperature": 0, "max_tokens": 40}
        chunks = client.say(model, stream=True, extra_body={"trace": True, "stats": True} | extra, **fields)
        return [chunk.choices[0] for chunk in chunks]

    drafted, plain = choices(), choices(speculate=False)
    tokens = [token for choice in drafted for token in choice.trace["tokens"]]
    assert "".join(token["text"] for token in tokens) == "".join(choice.delta.content for choice in plain[1:-1])
    assert {token["source"] for token in tokens} == {"target", source}
    assert sum(token["source"] == source for token in tokens) == drafted[-1].stats["accepted"]
    assert (plain[-1].stats["drafted"], len(plain[1:-1])) == (0, 40)


def test_a_diffusion_model_shows_its_canvas_and_refuses_by_name(tmp_path):
    config = DecoderConfig(tiny_denoiser(tmp_path, "full"), "fast-dllm", threads=1)
    with serving({"m": config}) as url, ValidatingClient(url) as client:
        chunks = client.say("m", stream=True, max_tokens=8, seed=0, extra_body={"trace": True} | LONG)
        canvases = [chunk.choices[0].trace["canvas"] for chunk in chunks if "canvas" in chunk.choices[0].trace]
        assert canvases[0].count(None) > canvases[-1].count(None)
        for field in ({"logprobs": True}, {"presence_penalty": 1}, {"response_format": {"type": "json_object"}}):
            reply = client.http.post("/v1/chat/completions", json={"messages": HELLO} | field)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, *field)
        with Decoder(config) as alone:
            asked = SamplingParams(max_tokens=8, temperature=1, seed=0, n=2, ignore_eos=True)
            expected = [output.text for output in alone.outputs([alone.make_job(Prompt(0, "", messages=HELLO), asked)])]
        for ask in (client.say, client.assemble):
            reply = ask("m", max_tokens=8, seed=0, n=2, extra_body={"ignore_eos": True})
            assert [choice.message.content for choice in reply.choices] == expected
        assert 'vllm:generation_tokens_total{model_name="m"} 40.0' in client.http.get("/metrics").text


def test_threads_share_a_tokenizer_that_was_saved_with_truncation(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    saved = tokenizers.Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.save(path)
    tokenizer = Tokenizer(checkpoint := Checkpoint(str(tmp_path)))
    assert checkpoint.hf_tokenizer.backend_tokenizer.truncation is None
    texts = [f"é{index} " * 500 for index in range(32)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: tokenizer.decode(tokenizer.encode(text)), texts)) == texts


def test_a_tokens_bytes_keep_its_space_and_its_part_of_a_character(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    vocabulary = {"▁the": 0, "re": 1, "<0xC3>": 2, "<0x0A>": 3, "▁é": 4}
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = tokenizers.decoders
    pieces.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    pieces.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(Checkpoint(str(tmp_path)))
    assert [tokenizer.token_bytes(id) for id in range(5)] == [b" the", b"re", b"\xc3", b"\n", b" \xc3\xa9"]
    bytewise, text = Tokenizer(Checkpoint(tiny())), "".join(map(chr, range(0x300))) + "🙂"
    assert b"".join(map(bytewise.token_bytes, bytewise.encode(text))) == text.encode()


def test_lm_eval_scores_as_with_its_own_transformers_back_end(url, tiny, hf, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    rows = [{"q": question, "a": index % 2} for index, question in enumerate(QUESTIONS)]
    write_task(tmp_path, "write", rows, doc_to_target="q")
    choosing = {"doc_to_choice": ["yes", "né"], "metric_list": [{"metric": "acc"}], "generation_kwargs": None}
    write_task(tmp_path, "choose", rows, output_type="multiple_choice", **choosing)
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def responses(kind, **arguments):
        run = simple_evaluate(kind, arguments, ["write", "choose"], task_manager=manager, bootstrap_iters=0)
        samples = {name: [sample["filtered_resps"] for sample in run["samples"][name]] for name in ("write", "choose")}
        return samples["write"], [each for row in samples["choose"] for each in row], run["results"]

    texts, scores, results = responses("hf", pretrained=tiny(), device="cpu")
    ours = responses("local-completions", model="org/drafted", base_url=f"{url}/v1/completions", batch_size=3)
    assert ours[0] == texts and any(text for (text,) in texts) and ours[2] == results
    assert ours[1] == [(pytest.approx(score, abs=1e-3), is_greedy) for score, is_greedy in scores]


def test_smollm2_answers_fills_a_schema_and_calls_a_tool():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    with serving({"smol": DecoderConfig(SMOL, "prompt-lookup", threads=1)}) as url, ValidatingClient(url) as client:

        def ask(text, **fields):
            messages = [{"role": "user", "content": text}]
            return client.say("smol", messages, temperature=0, max_tokens=40, **fields).choices[0]

        schema = {"type": "json_schema", "json_schema": {"name": "c", "schema": city | {"additionalProperties": False}}}
        answer = ask("What is the capital of France?", response_format=schema, extra_body={"stats": True})
        assert json.loads(answer.message.content) == {"city": "Paris"}
        tools = [{"type": "function", "function": {"name": "get_weather", "parameters": city}}]
        called = ask("What is the weather in Oslo?", tools=tools, tool_choice="required", parallel_tool_calls=False)
        assert json.loads(called.message.tool_calls[0].function.arguments) == {"city": "Oslo"}
