import gzip
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.prompts import Prompt, fingerprint, load_prompts
from outrider.platform.sampling.params import SamplingParams

NOON = 1738324800.25  # on 31 January 2025, UTC
SETTINGS = {"temperature": 0.7, "seed": 2**63 - 1, "stop": ["\n"], "logit_bias": {"5": -100}, "ignore_eos": True}
READ = SETTINGS | {"stop": ("\n",), "logit_bias": {5: -100.0}}


@pytest.fixture
def load(tmp_path):
    def load(row):
        (tmp_path / "log.jsonl").write_text(json.dumps(row))
        return load_prompts(tmp_path / "log.jsonl")[0]

    return load


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "n": 4, "top_p": None, "top_k": float("nan"), "stream": True, "logprobs": True, **SETTINGS},
        {"custom_id": "r", "body": {"prompt": "a", **SETTINGS}},
        {"request": {"body": json.dumps({"prompt": "a", **SETTINGS})}},
        {"prompt": "a", "sampling_params": SETTINGS},
    ],
)
def test_a_request_keeps_its_settings_and_time(load, row):
    prompt = load({"timestamp": NOON, **row})
    assert (prompt.sampling, prompt.arrival) == (READ, NOON)


def test_tables_give_the_same_as_json(tmp_path, load):
    expected = [replace(load({"prompt": "a", "time": NOON, **SETTINGS}), where=""), Prompt(1, "", "b")]
    (tmp_path / "log.csv").write_text(
        "Prompt;Time;Temperature;Seed;Stop;Logit Bias;Ignore EOS\n"
        f'a;2025-01-31 12:00:00,25;0,7;{2**63 - 1};"\n";"{{""5"": -100}}";TRUE\nb;;;;;;\n'
    )
    columns = {name: [value, None] for name, value in SETTINGS.items()} | {"prompt": ["a", "b"]}
    columns["time"] = pa.array([1738324800_250_000_001, None], pa.timestamp("ns", "Asia/Tokyo"))
    columns["logit_bias"] = pa.array([[(5, -100)], []], pa.map_(pa.int32(), pa.float32()))
    pq.write_table(pa.table(columns), tmp_path / "log.parquet")
    for name in ("log.csv", "log.parquet"):
        prompts = load_prompts(tmp_path / name)
        assert [replace(prompt, where="") for prompt in prompts] == expected
        assert fingerprint(prompts) == fingerprint(expected)


@pytest.mark.parametrize(
    "time",
    [
        *(1738324800_250 * 1000**power for power in range(3)),
        *("1738324800.25", "1738324800250", "1.73832480025e+18", "2025/01/31 12:00:00.25 UTC"),
        *("2025-01-31T12:00:00.250000001Z", "2025-01-31T13:00:00.25+01:00", "20250131T120000.25"),
    ],
)
def test_times_as_logs_write_them(load, time):
    assert load({"prompt": "a", "createdAt": time}).arrival == NOON


def test_whole_seconds_and_offsets(load):
    for time in ("[31/Jan/2025:13:00:00 +0100]", "Fri, 31 Jan 2025 12:00:00 GMT"):
        assert load({"prompt": "a", "time": time}).arrival == int(NOON)
    assert load({"prompt": "a", "arrival": 0}).arrival == 0
    assert load({"prompt": "a", "timestamp_ms": 1500}).arrival == 1.5


@pytest.mark.parametrize("time", ["01/02/2025 12:00", "2025-01-31", "1.74E+12", "1,500", "soon", True, 10**30, [1]])
def test_a_doubtful_time_is_reported_and_not_guessed(load, caplog, time):
    assert load({"prompt": "a", "timestamp": time}).arrival is None
    assert "line 1: the timestamp" in caplog.text


def test_a_spreadsheets_numbers(load, caplog):
    assert load({"prompt": "a", "temperature": "1.25E+00", "time": 12}).sampling == {"temperature": 1.25}
    assert not caplog.text
    load({"prompt": "a", "time": "45688.5"})
    assert "serial dates" in caplog.text


@pytest.mark.parametrize("bad", [{"temperature": "hot"}, {"top_p": 2}, {"seed": "1.2E+18"}, {"stop": [1]}])
def test_a_bad_setting_names_its_row(load, bad):
    with pytest.raises(InputError, match=f"line 1: .*{next(iter(bad))} must be"):
        load({"prompt": "a", **bad})


def test_a_row_beats_the_defaults_and_yields_to_the_user(load, tiny):
    prompt = load({"prompt": [1, 2], "temperature": 0.7, "top_p": 0.9, "max_completion_tokens": 9, "n": 3})
    base = SamplingParams(temperature=0, seed=5, max_tokens=4)
    with Decoder(DecoderConfig(str(tiny()), "plain")) as decoder:
        assert decoder.make_job(prompt, base)[1] == SamplingParams(temperature=0.7, top_p=0.9, seed=5, max_tokens=9)
    assert prompt.overridden(temperature=0, top_p=None, max_tokens=4).params(base) == replace(base, top_p=0.9)
    variants = [prompt, prompt.overridden(top_p=1), replace(prompt, arrival=0.0)]
    assert len({fingerprint([variant]) for variant in variants}) == 3


def test_a_row_that_asks_for_any_seed_takes_the_commands(load):
    assert load({"prompt": "a", "seed": -1}).params(SamplingParams(seed=4)).seed == 4


def test_a_gzipped_log_is_read_from_a_bucket(s3):
    s3.write("log.csv.gz", gzip.compress(b"prompt,ts\n" + b"".join(b"p,%d\n" % n for n in range(10_000))))
    prompts = load_prompts(s3.address("log.csv.gz", login="me:hush@"))
    assert [prompt.arrival for prompt in prompts] == list(range(10_000))
    assert prompts[0].where == f"{s3.address('log.csv.gz')}, line 2"
    with pytest.raises(InputError, match="No such file"):
        load_prompts(s3.address("absent.csv"))
