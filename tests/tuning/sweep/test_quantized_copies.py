"""Files under `quantized` that a server would treat differently, and weights that the search never reached."""

import json
import shutil

import pytest

from outrider import InputError
from outrider.tuning.sweep import run
from outrider.tuning.sweep.config import read_sweep
from tests.support.gguf_files import write_gguf


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "copy")


def check(path):
    decoder = run.open_decoder(sweep := read_sweep(path))
    run.check_sweep(sweep.for_model(decoder), decoder)


def test_a_copy_with_another_chat_template_is_refused(sweep_file, copy, tmp_path):
    write_gguf(copy, tmp_path / "same.gguf", ggml_type="Q8_0")
    (template := copy / "chat_template.jinja").write_text("Be brief. " + template.read_text())
    write_gguf(copy, tmp_path / "other.gguf", ggml_type="Q8_0")
    check(sweep_file(max_kl=1, quantized=["same.gguf"]))
    with pytest.raises(InputError, match=r"other\.gguf, whose chat template or tokenizer gives .* other tokens"):
        check(sweep_file(max_kl=1, quantized=["same.gguf", "other.gguf"]))


def test_a_copy_with_other_sampling_defaults_gets_a_warning(sweep_file, copy, tmp_path, caplog):
    rows = [{"model": "m", "messages": [{"role": "user", "content": word}]} for word in "ab"]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    path = sweep_file(max_kl=1, quantized=["copy"], prompts="log.jsonl")
    check(path)
    assert "other defaults" not in caplog.text
    (copy / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.3}))
    check(path)
    assert "copy, which has other defaults for temperature." in caplog.text


def test_the_results_name_what_the_search_did_not_reach(tune, copy):
    settings = {"max_kl": 1, "quantized": ["copy"], "repeats": 1}
    untried = "tried prompt-lookup, int8 target, int5 target, int4 target, copy."
    assert untried in " ".join(tune(trials=1, **settings).advice)
    assert "ended before" not in " ".join(tune(trials=6, **settings).advice)
