"""Each name that a release's user docs show still exists."""

import json
import pkgutil
from pathlib import Path

import pytest
import yaml

import outrider
from outrider import LLM, InputError, OutriderError, SamplingParams
from tests.released.command_line import flags_of, output_of, run
from tests.released.storage import RELEASES

FIRST_RELEASE = RELEASES[0]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)

# These names are copied from the docs. Those that a release can list are in its names.json.
IMPORTS = [
    "outrider.serve:build",
    "outrider.platform.tasks:solves",
    "outrider.tuning.denoiser.oracle:write_oracle",
    "outrider.pipelines.decoder:Decoder",
    "outrider.platform.config:DecoderConfig.read",
    "outrider.tuning.evaluation.model:DecoderLM",
]
SAMPLING_DEFAULTS = {
    "max_tokens": 256,
    "temperature": 0,
    "n": 1,
    "ignore_eos": False,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "speculate": True,
    "trace": False,
}
OTHER_SAMPLING_FIELDS = "top_k top_p min_p seed stop logprobs logit_bias grammar prompt_logprobs cache_salt"
OUTPUT_FIELDS = "text token_ids finish_reason prompt_tokens seed sample logprobs prompt_logprobs stats"
STATS = """target_passes drafted accepted prefill_s decode_s draft_s verify_s cached_tokens preemptions target_tokens
draft_tokens"""
GUIDED_STATS = "reward_tokens target_flops draft_flops reward_flops discarded_tokens steps reward_calls"
DIFFUSION_STATS = "branches positions filled"
# The keys that the stored decoder and sweep files do not use, since their tests show that the others work.
OTHER_SWEEP_KEYS = "column rate arrivals scorer lm_eval tracking storage"
OTHER_TRAINING_KINDS = "speculative-pipeline-decoding fastdraft pard"


def names_of(release, kind):
    return json.loads((release / "names.json").read_text())[kind]


def missing(names, owner):
    return [name for name in names.split() if not hasattr(owner, name)]


@each_release
def test_exported_names(release):
    for module, names in names_of(release, "modules").items():
        assert missing(names, pkgutil.resolve_name(module)) == []


@pytest.mark.parametrize("name", IMPORTS)
def test_imports_shown_in_the_docs(name):
    assert callable(pkgutil.resolve_name(name))


@each_release
def test_commands_and_flags(release):
    lost = {command: set(flags.split()) - flags_of(command) for command, flags in names_of(release, "flags").items()}
    assert {command: flags for command, flags in lost.items() if flags} == {}
    assert output_of("--version").strip() == outrider.__version__


@each_release
def test_methods_with_their_aliases_and_options(release):
    listed = json.loads(output_of("methods --json"))
    options = {name: set(method["options"]) for method in listed for name in (method["name"], *method["aliases"])}
    for name, released in names_of(release, "methods").items():
        for each in (name, *released["aliases"].split()):
            assert set(released["options"].split()) <= options[each], each


def test_sweep_keys(restored):
    def error_for(key):
        Path("bad.yaml").write_text(yaml.safe_dump({"methods": ["speculative"], key: [[]]}))
        completed = run("tune bad.yaml --model models/target --out results")
        assert completed.status == 2
        return completed.stderr.lower()

    restored(FIRST_RELEASE)
    assert "unknown" in error_for("no_such_key")
    assert [key for key in OTHER_SWEEP_KEYS.split() if "unknown" in error_for(key)] == []


def test_training_kinds(restored):
    def error_for(kind):
        flags = "--model models/target --prompts prompts.jsonl --set no_such_option=1 --out results"
        return run(f"train {kind} {flags}").stderr

    restored(FIRST_RELEASE)
    assert "no_such_option" not in error_for("no-such-kind")
    assert [kind for kind in OTHER_TRAINING_KINDS.split() if "no_such_option" not in error_for(kind)] == []


def test_sampling_params():
    assert {name: getattr(SamplingParams(), name) for name in SAMPLING_DEFAULTS} == SAMPLING_DEFAULTS
    values = {name: getattr(SamplingParams(), name) for name in OTHER_SAMPLING_FIELDS.split()}
    assert SamplingParams(**values | SAMPLING_DEFAULTS) == SamplingParams()


def test_the_calls_of_llm_and_their_results(restored):
    restored(FIRST_RELEASE)
    params = SamplingParams(max_tokens=4, logprobs=2)
    with LLM("models/target", method="plain") as llm:
        [output] = llm.generate(prompts=["from 1:"], params=params)
        [chat] = llm.chat(conversations=[[{"role": "user", "content": "from 1"}]], params=[params])
        pieces = list(llm.stream(prompt="from 1:", params=params))
        [error, answered] = llm.generate([[10**6], "from 1:"], params, return_errors=True)
        with pytest.raises(InputError):
            llm.generate([[10**6]], params)
    assert missing(OUTPUT_FIELDS, output) == missing(STATS, output.stats) == []
    assert missing("logprob top", output.logprobs[0]) == []
    assert output.text == chat.text == answered.text == pieces[-1].output.text == "".join(p.text for p in pieces)
    assert [token for piece in pieces for token in piece.token_ids] == output.token_ids
    assert isinstance(error, OutriderError)


def decode_with(method, prompts, params, model="models/target", **settings):
    with LLM(model, method=method, plugins=[str(Path(__file__).with_name("documented_parts.py"))], **settings) as llm:
        return [llm.generate([prompt], params)[0] for prompt in prompts]


def test_what_the_plugin_guide_promises_a_drafter_a_shape_and_a_rule(restored):
    restored(FIRST_RELEASE)
    greedy, sampled = SamplingParams(max_tokens=12), SamplingParams(max_tokens=12, temperature=1, seed=1)
    [plain] = decode_with("plain", ["from 1:"], greedy)
    first, second = decode_with("observing-drafter", ["from 1:"] * 2, greedy)
    [shaped] = decode_with("one-level", ["from 1:"], greedy, draft="models/draft")
    assert plain.token_ids == first.token_ids == second.token_ids == shaped.token_ids
    assert first.stats["wrong_states"] == first.stats["earlier_replies"] == 0
    assert first.stats["attention_seen"] > 0 and second.stats["earlier_replies"] > 0
    assert shaped.stats["sound_nodes"] >= shaped.stats.drafted > 0

    once, again = decode_with("first-token-rejection", ["from 1:"] * 2, sampled, draft="models/draft")
    assert once.token_ids == again.token_ids and once.stats["calls"] >= once.stats.accepted > 0


def test_what_the_plugin_guide_promises_a_diffusion_part(restored):
    restored(FIRST_RELEASE, "oracle")
    for method, passes in {"rightmost": 16, "stop-early": 3}.items():
        [output] = decode_with(method, ["sort c a b ="], SamplingParams(max_tokens=16), model="results/oracle")
        assert (output.text.split(), output.stats.target_passes) == (["a", "b", "c"], passes)
        assert missing(DIFFUSION_STATS, output.stats) == []


def test_what_the_plugin_guide_promises_a_search(restored):
    restored(FIRST_RELEASE)
    Path("length.py").write_text("def grade(prompt, reply, reference):\n    return len(reply)\n")
    params, options = SamplingParams(max_tokens=8), {"n": 1, "speculation": "plain"}
    [plain] = decode_with("plain", ["from 1:"], params)
    [output] = decode_with("best-line", ["from 1:"], params, reward="length.py:grade", options=options)
    assert output.text == plain.text and output.stats["lines"] == output.stats["reward_calls"] == 4
    assert missing(GUIDED_STATS, output.stats) == []
