"""Public traces with lengths and times but no text, as a workload."""

import json
from itertools import takewhile

import pytest

from outrider.cli.flags import SamplingFlags
from outrider.cli.prompt_flags import PromptFlags
from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.prompts import length_traces, load_prompts, read_prompt_file
from outrider.platform.sampling.params import SamplingParams
from outrider.tuning.bench.workload import LoadPattern
from outrider.tuning.sweep.config import read_sweep

MOONCAKE = (
    '{"timestamp": 0, "input_length": 40, "output_length": 6, "hash_ids": [0]}\n'
    '{"timestamp": 250, "input_length": 60, "output_length": 4, "hash_ids": [1]}\n'
)
TRACES = {
    "mooncake.jsonl": MOONCAKE,
    "qwen.jsonl": '{"chat_id": 1, "timestamp": 61.0, "input_length": 40, "output_length": 6, "type": "text"}\n'
    '{"chat_id": 2, "timestamp": 61.25, "input_length": 60, "output_length": 4, "type": "text"}\n',
    "azure.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2023-11-16 18:15:46.5000000,40,6\n2023-11-16 18:15:46.7500000,60,4\n",
    "burstgpt.csv": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,40,6,46,API log\n5.1,GPT-4,0,0,0,API log\n5.25,GPT-4,60,4,64,Conversation log\n",
    "vidur.txt": "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,40,6\n0.25,60,4\n",
}


@pytest.fixture(scope="module")
def decoder(tiny):
    with Decoder(DecoderConfig(tiny(), "plain")) as decoder:
        yield decoder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "book.txt").write_text(
        length_traces.default_text()[:5000], encoding="utf-8"
    )
    return path


@pytest.mark.parametrize("name", TRACES)
def test_each_layout_gives_its_lengths_and_times(decoder, text, tmp_path, caplog, name):
    (path := tmp_path / name).write_text(TRACES[name])
    flags = PromptFlags(str(path), trace_text=str(text))
    work = flags.workload(flags.resolve(SamplingFlags()), decoder, SamplingParams(), LoadPattern(arrivals="logged"))
    assert [(len(ids), params.max_tokens, params.ignore_eos) for ids, params in work.jobs] == [(40, 6, 1), (60, 4, 1)]
    assert work.load.arrival_times(work.prompts) == [0, 0.25]
    assert all(decoder.tokenizer.decode(ids) in text.read_text(encoding="utf-8") for ids, _ in work.jobs)
    assert ("1 row(s) with a length of 0" in caplog.text) == (name == "burstgpt.csv")


@pytest.mark.parametrize("block", [512, 16])
def test_prompts_share_the_blocks_that_their_hash_ids_do(tmp_path, block):
    blocks = [(2.5, [0, 1, 2]), (3.5, [0, 1, 3, 4]), (1.5, [0, 5]), (2, [6, 1]), (0.5, [0])]
    rows = [{"input_length": int(count * block), "output_length": 1, "hash_ids": ids} for count, ids in blocks]
    (path := tmp_path / "trace.json").write_text(json.dumps(rows))
    filled = length_traces.fill_traces(read_prompt_file(path).prompts, lambda _: list(range(100_000)), "")
    first, *others = (prompt.token_ids for prompt in filled)
    shared = [len(list(takewhile(bool, map(int.__eq__, first, other)))) for other in others]
    assert [count / block for count in shared] == [2, 1, 0, 0.5]
    assert first == list(range(first[0], first[0] + len(first)))  # one passage, and no repeats


def test_bench_runs_a_trace_and_says_whose_acceptance_it_is(cli, tiny, tmp_path):
    (path := tmp_path / "trace.jsonl").write_text(MOONCAKE + '{"input_length": 500, "output_length": 20}')
    flags = ["--model", tiny(), "--method", "plain", "--prompts", path, "--repeats", 1]
    code, _, error = cli("bench", *flags)
    assert code == 2 and "line 3: The request has 520 tokens with its reply" in error
    code, out, _ = cli("bench", *flags, "--skip-bad-rows", "--arrivals", "logged", "--json")
    result = json.loads(out)
    assert (code, result["rows"][0]["tokens"]) == (0, 10)
    assert "not those of your own traffic" in result["conditions"]["workload_notes"][-1]


def test_a_sweep_takes_neighbouring_rows(decoder, sweep_file, text, tmp_path):
    (tmp_path / "trace.csv").write_text("Timestamp,Request tokens,Response tokens\n" + "1,30,4\n" * 50)
    sweep = read_sweep(sweep_file(prompts="trace.csv", limit=6, trace_text=str(text))).for_model(decoder)
    prompts = sweep.search_prompts + sweep.holdout_prompts
    assert [prompt.id - prompts[0].id for prompt in prompts] == list(range(6))
    assert len({tuple(prompt.token_ids) for prompt in prompts}) == 6


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (MOONCAKE, {}, "is a length trace, and has no text"),
        (MOONCAKE, {"column": "hash_ids"}, "'hash_ids' is no prompt. Leave --column out"),
        ('{"input_length": -1, "output_length": 1}', {}, "line 1: input_length is -1"),
        ('{"input_length": "1.000", "output_length": 1}', {}, "line 1: input_length is '1.000'"),
        ('{"input_length": 1, "output_length": 1, "hash_ids": "a"}', {}, "line 1: hash_ids is 'a'"),
    ],
)
def test_what_a_trace_cannot_be_used_for(tmp_path, content, options, message):
    (path := tmp_path / "trace.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        load_prompts(path, **options)
