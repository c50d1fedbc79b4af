"""Every architecture gives the logits that transformers gives in float32."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider.platform.backends.adapter import AdaptedModel
from outrider.platform.models.checkpoint import Checkpoint
from tests.conftest import SMOL
from tests.operations import (
    ODD,
    PARENTS,
    assert_close,
    chain,
    chunked,
    every_row,
    load,
    logits,
    original,
    original_logits,
    paths,
    random_tokens,
    tree,
)


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, "factor": 4.0, **parameters}}


SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
NATIVE = {
    "grouped heads": ("llama", {}),
    "tied, with a key head for each": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "biases and odd sizes": ("llama", ODD | {"attention_bias": True, "mlp_bias": True}),
    "narrow heads": ("llama", ODD | {"head_dim": 8, "num_attention_heads": 5, "num_key_value_heads": 1}),
    "wide heads": ("llama", ODD | {"head_dim": 80}),
    "bfloat16": ("llama", {"dtype": torch.bfloat16}),
    "float16": ("llama", {"dtype": torch.float16}),
    "linear rope": ("llama", rope("linear")),
    "dynamic rope": ("llama", rope("dynamic")),
    "yarn rope": ("qwen2", rope("yarn", original_max_position_embeddings=128)),
    "llama3 rope": (
        "llama",
        rope("llama3", original_max_position_embeddings=128, low_freq_factor=1.0, high_freq_factor=4.0),
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral with a window": ("mistral", {"sliding_window": 5}),
    "qwen2 with a window": ("qwen2", SLIDING),
    "qwen3": ("qwen3", ODD),
    "qwen3 with a window": ("qwen3", ODD | SLIDING),
}
ADAPTED = {
    "gpt2": {},
    "gpt_neox": {},
    "gemma2": {"head_dim": 16, "sliding_window": 5},
    "gemma3_text": {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "bloom": {},
    "mpt": {},
    "mixtral": {"num_local_experts": 4},
}


def assert_matches(model, name, tolerance=2e-4, length=45):
    """In chunks, in single steps, and for a tree deeper than any of the windows."""
    module, tokens, drafted = original(name), random_tokens(length), random_tokens(len(PARENTS), 1)
    ends = [3, length - 2, length - 1, length]
    assert_close(chunked(model, tokens, ends), original_logits(module, tokens), tolerance)
    branches = logits(model, tree(drafted, PARENTS, range(length), range(100, 100 + len(PARENTS))))
    for row in (4, 5, 8, 12):
        expected = original_logits(module, tokens + paths(drafted, PARENTS)[row])[-1]
        assert_close(branches[row], expected, tolerance)


@pytest.mark.parametrize("backend", ["torch", "c"])
@pytest.mark.parametrize("case", NATIVE)
def test_the_native_decoder_matches_transformers(tiny, case, backend):
    family, settings = NATIVE[case]
    model = load(folder := tiny(family, **settings), backend)
    assert model.description.startswith(backend)
    assert_matches(model, folder)


@pytest.mark.parametrize("format", ["bfloat16", "float16"])
def test_half_weights_lose_nothing_in_c(tiny, format):
    folder = tiny(dtype=getattr(torch, format))
    model = load(folder, "c", format="auto")
    assert f" {format}," in model.description
    assert_matches(model, folder)


@pytest.mark.parametrize("backend", ["torch", "c"])
def test_sharded_weights(tiny, tmp_path, backend):
    original(tiny()).save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(load(str(tmp_path), backend), tiny())


def test_tied_weights_may_be_stored_as_the_head(tiny, tmp_path):
    folder = shutil.copytree(source := tiny(tie_word_embeddings=True), tmp_path / "model")
    tensors = load_file(f"{source}/model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, folder / "model.safetensors")
    assert_matches(load(str(folder)), source)


@pytest.mark.parametrize("family", ADAPTED)
def test_the_adapter_matches_transformers(tiny, family):
    model = load(folder := tiny(family, **ADAPTED[family]))
    assert isinstance(model, AdaptedModel)
    assert_matches(model, folder)


def test_the_adapter_taps_exports_and_loads(tiny):
    first, second, tokens = load(tiny("gpt2")), load(tiny("gpt2")), random_tokens(9)
    [readout] = first.run([segment := chain(tokens, want=every_row(9, taps=[1]))])
    states = original(tiny("gpt2"))(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    assert_close(readout.taps[1], states[1][0])
    second.load(segment.slots + 20, first.export(segment.slots))
    assert_close(logits(second, chain(tokens, 8, range(20, 29))), readout.logits[8:])


def test_a_window_is_found_under_its_other_name(tiny):
    assert Checkpoint(tiny("mpt", max_seq_len=96, max_position_embeddings=None)).window == 96


@pytest.mark.parametrize(
    ("name", "backend", "format"),
    [(SMOL, "c", "bfloat16"), (SMOL, "torch", "float32"), ("openai-community/gpt2", "auto", "float32")],
)
def test_real_models(name, backend, format):
    assert_matches(load(name, backend, format=format), Checkpoint(name).folder, tolerance=2e-3, length=12)
