"""Model folders as people have them load, and mean what their own files say."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer as FileTokenizer
from tokenizers import decoders, models, pre_tokenizers

from outrider import LLM, SamplingParams
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.source import ModelSource
from outrider.platform.core.errors import InputError
from outrider.platform.text.tokenizer import Tokenizer


def reply(model, **settings):
    with LLM(model, method="plain", threads=1, **settings) as llm:
        return llm.generate([[5, 6, 7]], SamplingParams(max_tokens=6, ignore_eos=True))[0].token_ids


def without_weights(model, folder):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    return load_file(f"{model}/model.safetensors")


def configured(model, folder, **changes):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("layout", ["whole", "sharded", "before torch 1.6"])
def test_pickled_weights(tiny, tmp_path, family, layout):
    tensors = without_weights(tiny(family), tmp_path)
    if layout == "sharded":
        places = {key: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, key in enumerate(tensors)}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
        for shard in set(places.values()):
            torch.save({key: own for key, own in tensors.items() if places[key] == shard}, tmp_path / shard)
    else:
        torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=layout == "whole")
    assert reply(tmp_path) == reply(tiny(family))


@pytest.mark.parametrize(
    ("family", "rename"),
    [
        ("llama", "_orig_mod.{}".format),
        ("llama", "module._orig_mod.{}".format),
        ("llama", "base_model.model.{}".format),
        ("llama", "model.{}".format),
        ("llama", "policy.{}".format),
        ("llama", lambda key: key.replace(".self_attn", "._checkpoint_wrapped_module.self_attn")),
        ("llama", lambda key: key.removeprefix("model.")),
        ("gpt2", "_orig_mod.{}".format),
        ("gpt2", "module.{}".format),
        ("gpt2", "model.{}".format),
        ("gpt2", "agent.policy.{}".format),
    ],
)
def test_a_wrappers_prefix(tiny, tmp_path, family, rename):
    tensors = without_weights(tiny(family), tmp_path)
    save_file({rename(key): own for key, own in tensors.items()}, tmp_path / "model.safetensors")
    assert reply(tmp_path) == reply(tiny(family))


def test_a_stored_causal_mask_is_not_taken_for_a_weight(tiny, tmp_path):
    mask = {"transformer.h.0.attn.bias": torch.ones(1, 1, 512, 512, dtype=torch.bool).tril()}
    torch.save(without_weights(tiny("gpt2"), tmp_path) | mask, tmp_path / "pytorch_model.bin")
    assert reply(tmp_path) == reply(tiny("gpt2"))


def test_a_file_with_two_models_is_not_read_as_either(tiny, tmp_path):
    tensors = without_weights(tiny(), tmp_path)
    both = {f"{role}.{key}": own.clone() for role in ("student", "teacher") for key, own in tensors.items()}
    save_file(both, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="is missing"):
        reply(tmp_path)


def test_tokenizer_json_decides_whatever_class_the_config_names(tiny, tmp_path):
    """As in SmolLM2: digits are split off first, so the two line breaks before one stay together."""
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    vocabulary = {character: id for id, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    own = FileTokenizer(models.BPE(vocabulary | {"ĊĊ": 256}, [("Ċ", "Ċ")]))
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    own.pre_tokenizer, own.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    own.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    tokenizer, text = Tokenizer(Checkpoint(str(tmp_path))), "a:\n\n1."
    assert tokenizer.encode(text) == own.encode(text).ids and 256 in tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("scaling", "window"),
    [
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        ({"rope_type": "yarn", "factor": 2.0}, 81920),
        ({"rope_type": "linear", "factor": 2.0}, 81920),
        (
            {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | {"original_max_position_embeddings": 8192},
            40960,
        ),
        (None, 40960),
    ],
)
def test_rope_scaling_raises_max_model_len_as_in_vllm(tiny, tmp_path, scaling, window):
    path = Path(configured(tiny("qwen2"), tmp_path, max_position_embeddings=40960, rope_scaling=scaling), "config.json")
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "rope_parameters"}))
    assert Checkpoint(str(tmp_path)).max_model_len == window


@pytest.mark.parametrize("method", ["plain", "prompt-lookup"])
@pytest.mark.parametrize("length", [12, 512])
def test_max_model_len_limits_a_request(tiny, method, length):
    with LLM(tiny(), method=method, max_model_len=length, threads=1) as llm:
        [output] = llm.generate([[5] * (length - 4)], SamplingParams(max_tokens=50, ignore_eos=True))
        assert (len(output.token_ids), output.finish_reason) == (4, "length")
        with pytest.raises(InputError, match=str(length)):
            llm.generate([[5] * length])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_max_model_len_cannot_exceed_the_models_own(tiny, family):
    assert Checkpoint(ModelSource(tiny(family), max_model_len=100)).max_model_len == 100
    with pytest.raises(InputError, match=r"max_model_len is 513, .* only 512 tokens"):
        Checkpoint(ModelSource(tiny(family), max_model_len=513))


def test_a_drafter_with_another_tokenizer_is_pointed_to_the_method_for_it(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    stored["model"]["vocab"] = {token: 255 - id for token, id in stored["model"]["vocab"].items()}
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="Use the method heterogeneous-vocab-sd"):
        LLM(tiny(), draft=tmp_path)
