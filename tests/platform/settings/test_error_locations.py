import pickle
from dataclasses import dataclass, field

import pytest

from outrider.pipelines.registry.method import find_method
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError, under_setting, unknown_name_error
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.settings.schema import Checked, build, option
from outrider.platform.settings.yaml_files import naming_error_line, read_settings

FILE = """\
# a comment
seed: 1
methods:
  - speculative
  - prompt-lookup
sampling:
  seed: 2
  stop: [a]
decoder:
  model: m
  quantization:
    draft: int8
space:
  speculative:
    draft_length: 3
"""


@dataclass(frozen=True)
class Settings(Checked):
    methods: list[str]
    sampling: SamplingParams
    decoder: dict[str, object]
    space: dict[str, object] = field(default_factory=dict)
    seed: int = option(0, "", low=0)


def check(path):
    values = read_settings(path, 1)
    with naming_error_line(path):
        settings = build(Settings, values, "setting")
        methods = [find_method(name) for name in settings.methods]
        with under_setting("decoder"):
            DecoderConfig.from_values(settings.decoder)
        with under_setting("space"):
            methods[0].configure(settings.space["speculative"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("methods:", "metods:", "line 3: Unknown setting 'metods'. Did you mean 'methods'"),
        ("seed: 1", "seed: -1", "line 2: seed must be at least 0"),
        ("seed: 2", "seed: .nan", "line 7: seed must be a whole number"),
        ("seed: 2", "sead: 2", "line 7: Unknown sampling setting 'sead'. Did you mean 'seed'"),
        ("prompt-lookup", "prompt-lokup", "line 5: Unknown method .* Did you mean 'prompt-lookup'"),
        ("prompt-lookup", "7", "line 5: Each item of methods must be text"),
        ("[a]", f"[{'a' * 2000}]", "line 8: A stop string may have at most"),
        ("[a]", "[[a]]", "line 8: Each item of stop"),
        ("[a]", "&loop [*loop]", "line 8: an alias stands inside the value that it names"),
        ("model: m", "seed: 1", "line 10: Unknown decoder setting 'seed'"),
        ("model: m", "draft: m", "line 9: The decoder setting 'model' is missing"),
        ("model: m", "<<: {model: m, dtype: flaot32}", "line 10: dtype must be .* Did you mean 'float32'"),
        ("draft: int8", "drafter: int8", "line 12: Unknown quantization key 'drafter'. Did you mean 'draft'"),
        ("int8", "[int8]", "line 12: quantization"),
        ("draft_length", "draft_lenght", "line 15: Unknown speculative option .* Did you mean 'draft_length'"),
    ],
)
def test_an_error_names_its_line(tmp_path, old, new, message):
    (tmp_path / "s.yaml").write_text(FILE.replace(old, new), "utf-16", newline="\r\n")
    with pytest.raises(InputError, match=f"s.yaml, {message}"):
        check(tmp_path / "s.yaml")


def test_a_flags_fault_is_not_laid_on_the_files_line(tmp_path):
    (tmp_path / "d.yaml").write_text("model: m\nthreads: 2\nmax_batch: 0")
    with pytest.raises(InputError, match=r"d\.yaml, as overridden: threads"):
        DecoderConfig.read(tmp_path / "d.yaml", {"threads": 0})
    with pytest.raises(InputError, match=r"d\.yaml, line 3: max_batch"):
        DecoderConfig.read(tmp_path / "d.yaml", {"threads": 1})


def test_an_error_keeps_its_key_between_processes():
    error = unknown_name_error("thing", "a", ["b"])
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.key, copy.value) == (str(error), ("a",), ...)
