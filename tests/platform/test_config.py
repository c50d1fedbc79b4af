import json
from pathlib import Path

import numpy as np
import pytest

from outrider.cli.flags import DecoderFlags
from outrider.pipelines.registry.method import find_method
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.profiling import cost
from outrider.platform.sampling.params import SamplingParams
from tests.support.decoders import decoder, worker_of

HERE = cost.CostKey("a machine", "a model")
FILE = "# café\nmodel: org/big\nmethod: speculative\ndraft:\noptions:\n  min_confidence: 1e-1\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_are_read_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "d.yaml").write_text(FILE, encoding, newline=newline)
    expected = DecoderConfig("org/big", "speculative", options={"min_confidence": 0.1})
    assert DecoderConfig.read(tmp_path / "d.yaml") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"model: a\nmodel: b", "line 2.*given twice"),
        (b"model: a\noptions: {x: 1, x: 2}", "given twice"),
        (b"model: a\nmetod: auto", "Did you mean 'method'"),
        (b"model: a\nversion: 2", "version 2.*Upgrade"),
        (b"model: a\nversion: one", "whole number"),
        (b"method: auto", "'model' is missing"),
        (b"model: a\nthreads: 0", "at least 1"),
        (b"model: a\nthreads: yes", "whole number"),
        (b"model: a\ndevices: 2", "placement: ray"),
        (b"model: a\nquantization: {draft: int3}", "int8, int5, int4"),
        (b"model: a\noptions:\n\tx: 1", "line 3.* no tabs"),
        (b"model: a\nthreads: '2.5'", "whole number"),
        (b"```yaml\nmodel: a\nthreads: 0\n```", "line 3.* at least 1"),
        (b"model: a\nrevision: 1.0", "line 2.* Put it in quotes"),
        (b"model: !!bool a", "not valid YAML"),
        (b"model: !!map [a]", "not valid YAML"),
        (b"model: caf\xe9", "UTF-8"),
        (b"- model", "key: value"),
        (b"", "key: value"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (tmp_path / "d.yaml").write_bytes(content)
    with pytest.raises(InputError, match=f"d.yaml.*{message}"):
        DecoderConfig.read(tmp_path / "d.yaml")


PLAIN = "version: 1\nmodel: a # ours\nthreads: 2\nbatch_invariant: true\nquantization:\n  draft: int8\n"


@pytest.mark.parametrize(
    "text",
    [
        f"```yaml\n{PLAIN}```\n",
        PLAIN.replace(" ", "\xa0"),
        PLAIN.replace(": ", ":\t"),
        PLAIN.replace("1", "'1'").replace("2", '"2"').replace("true", "'true'"),
    ],
    ids=["fenced", "no-break spaces", "tabs after colons", "quoted numbers"],
)
def test_a_pasted_file_is_the_typed_one(tmp_path, text):
    (tmp_path / "d.yaml").write_text(f"\ufeff{text}", "utf-8", newline="\r\n")
    expected = DecoderConfig("a", threads=2, batch_invariant=True, quantization={"draft": "int8"})
    assert DecoderConfig.read(tmp_path / "d.yaml") == expected


def test_text_in_a_file_stays_as_typed(tmp_path):
    text = "model: a\xa0b\nrevision: '12'\nchat_template_kwargs: {n: '1', user: 'Nom\xa0:\xa0A'}"
    (tmp_path / "d.yaml").write_text(text, "utf-8")
    expected = DecoderConfig("a\xa0b", revision="12", chat_template_kwargs={"n": "1", "user": "Nom\xa0:\xa0A"})
    assert DecoderConfig.read(tmp_path / "d.yaml") == expected


@pytest.mark.parametrize("name", ["missing.yaml", "."])
def test_an_unreadable_file_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="Cannot read"):
        DecoderConfig.read(tmp_path / name)


def test_a_written_file_names_the_same_models_from_anywhere(tmp_path, monkeypatch):
    (tmp_path / "big").mkdir()
    monkeypatch.chdir(tmp_path)
    settings = {"draft": "org/small", "options": {"max_nodes": 3}, "quantization": {"draft": "none"}}
    DecoderConfig("big", **settings).write(Path("out/best.yaml"))
    monkeypatch.chdir("out")
    assert DecoderConfig.read("best.yaml") == DecoderConfig(str(tmp_path / "big"), **settings)
    assert [path.name for path in Path().iterdir()] == ["best.yaml"]


def test_a_folder_is_found_beside_the_file(tmp_path):
    (tmp_path / "big").mkdir()
    (tmp_path / "d.yaml").write_text("model: big")
    assert DecoderConfig.read(tmp_path / "d.yaml").model == str(tmp_path / "big")


def test_options_are_merged_unless_the_method_changes():
    base = {"model": "a", "method": "opt-tree", "options": {"nodes": 3, "max_depth": 2}}
    assert DecoderConfig.from_values(base, {"options": {"nodes": 9}}).options == {"nodes": 9, "max_depth": 2}
    assert DecoderConfig.from_values(base, {"method": "plain"}).options == {}


def test_overrides_can_complete_a_file(tmp_path):
    (tmp_path / "d.yaml").write_text("draft: b\ndevices: 2\ntensor_parallel: 1\nreward:")
    found = DecoderConfig.read(tmp_path / "d.yaml", {"model": "a", "placement": "ray"})
    assert found == DecoderConfig("a", draft="b", devices=2, placement="ray")
    with pytest.raises(InputError, match="tensor_parallel: 2 needs placement: ray"):
        DecoderConfig.read(tmp_path / "d.yaml", {"model": "a", "devices": 1, "tensor_parallel": 2})


@pytest.mark.parametrize(
    "value", [float("nan"), np.float32("inf"), 10**400, "1", True, None, -1], ids=lambda value: str(value)[:8]
)
def test_a_number_must_be_one(value):
    with pytest.raises(InputError, match="temperature must be"):
        SamplingParams(temperature=value)


def test_numpy_numbers_become_plain_ones():
    params = SamplingParams(max_tokens=np.int64(3), temperature=np.float32(0.5))
    assert json.dumps([params.max_tokens, params.temperature]) == "[3, 0.5]"


def test_a_curve_interpolates_and_extends():
    curve = cost.CostTable([1, 4, 8], [1.0, 4.0, 8.0], per_sequence=0.5, per_key=0.01, per_pair=0.001)
    assert [curve(rows) for rows in (1, 3, 8, 9, 20)] == pytest.approx([1, 3, 8, 9, 20])
    assert curve(4, sequences=2, context=100) == pytest.approx(4 + 0.5 + 2 + 0.2)


@pytest.mark.parametrize("cache_tokens", [2, 17, None])
def test_a_curve_is_measured_once_and_again_if_damaged(tiny, tmp_path, monkeypatch, cache_tokens):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path))
    model = worker_of(decoder("plain", tiny(), cache_tokens=cache_tokens)).model
    curve = cost.cached_cost_table(model, HERE)
    assert 0 < curve(1) == curve.seconds[0] and curve(1000) >= curve.seconds[-1]
    assert cost.cached_cost_table(model, HERE) == curve
    [path] = tmp_path.glob("curves/*")
    path.write_text("{")
    assert cost.cached_cost_table(model, HERE) != curve


def laughs(kind):
    """Ten levels, each of which names the level below nine times."""
    below = [", ".join([f"*a{level}"] * 9) for level in range(9)]
    levels = [f"[{names}]" if kind == "list" else f"{{<<: [{names}]}}" for names in below]
    return "".join(f"  a{level}: &a{level} {value}\n" for level, value in enumerate(["{x: 1}", *levels]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"{key}:\n{laughs(kind)}", "aliases expand")
            for key in ("version", "options")
            for kind in ("list", "merge")
        ),
        (f"options: {{a: &a {'x' * 5000}, b: [{'*a, ' * 5000}]}}", "aliases expand"),
        ("options: &a {b: *a}", "alias stands inside"),
        (f"options: {{a: {'[' * 100}{']' * 100}}}", "nested over 64 deep"),
    ],
    ids=lambda text: text[:14],
)
def test_yaml_that_expands_without_bound_is_refused(tmp_path, text, message):
    (tmp_path / "d.yaml").write_text(f"model: a\n{text}")
    with pytest.raises(InputError, match=rf"d.yaml, line \d+: .*{message}"):
        DecoderConfig.read(tmp_path / "d.yaml")


def test_ordinary_aliases_and_numbers_mean_what_they_seem_to(tmp_path):
    text = "version: 1.0\nmodel: &m a\ndraft: *m\nthreads: 4.0\nmax_batch: 010\nprefill_chunk: 08\ncache_tokens: 1e3\n"
    (tmp_path / "d.yaml").write_text(f"{text}chat_template_kwargs: {{time: 12:30}}")
    found = DecoderConfig.read(tmp_path / "d.yaml")
    assert repr((found.threads, found.max_batch, found.prefill_chunk, found.cache_tokens)) == "(4, 10, 8, 1000)"
    assert (found.draft, found.chat_template_kwargs) == ("a", {"time": "12:30"})
    with pytest.raises(InputError, match=r"whole number, not 4\.5"):
        DecoderConfig("a", max_batch=4.5)


@pytest.mark.parametrize("revision", ["1234e56", "0981234", "1.0", "main"])
def test_a_written_revision_is_read_back_as_text(tmp_path, revision):
    DecoderConfig("org/a", revision=revision).write(tmp_path / "d.yaml")
    assert DecoderConfig.read(tmp_path / "d.yaml").revision == revision


def test_a_revision_goes_with_its_model():
    base = {"model": "a", "revision": "1", "draft": "b", "draft_revision": "2"}
    assert DecoderConfig.from_values(base, {"model": "a", "draft": "c"}) == DecoderConfig("a", revision="1", draft="c")
    assert DecoderConfig.from_values(base, {"model": "c", "revision": "3"}).revision == "3"


def test_a_repeated_setting_is_an_error():
    with pytest.raises(InputError, match="--set gives k twice"):
        DecoderFlags(model="a", set=["k=1", " k=3"]).resolve()


@pytest.mark.parametrize(("name", "hint"), [("Prompt_Lookup", "Did you mean 'prompt-lookup'"), ("zzz", "")])
def test_a_mistyped_method_gets_one_short_line(name, hint):
    with pytest.raises(InputError, match=f"{hint}.*`outrider methods` lists them") as refusal:
        find_method(name)
    assert len(str(refusal.value)) < 120
