"""Tiny random diffusion models, under each family's own config keys and tensor names."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForMaskedLM, PreTrainedTokenizerFast

from outrider.platform.models.predictors.commit_filter import FILE_NAME, filter_bytes
from outrider.tuning.verify.tiny_models import END_ID, tiny_checkpoint

MASK, MASK_ID, VOCAB_SIZE = "<mask>", END_ID + 1, END_ID + 2
ROPE_THETA = 500.0  # no default, so that a loader which drops it is caught
BASE_MODEL_TYPES = {"llada": "llama", "dream": "qwen2", "sdar": "qwen3", "fast-dllm-v2": "qwen2", "a2d": "qwen3"}
ENCODERS = ["bert", "roberta"]

_OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "llada": {"model_type": "llada", "architectures": ["LLaDAModelLM"], "mask_token_id": MASK_ID},
    "dream": {"model_type": "Dream", "architectures": ["DreamModel"], "mask_token_id": MASK_ID},
    "sdar": {
        "model_type": "sdar",
        "architectures": ["SDARForCausalLM"],
        "mask_token_id": MASK_ID,
        "block_size": 4,
        "attn_implementation": "flex_attention",
        "fuse_cross_entropy": True,
    },
    "fast-dllm-v2": {"model_type": "Fast_dLLM_Qwen", "architectures": ["Fast_dLLM_QwenForCausalLM"], "bd_size": 32},
    "a2d": {"model_type": "a2d-qwen3", "architectures": ["A2DQwen3LMHeadModel"]},
}
_LLADA_NAMES = {
    r"model\.embed_tokens": "model.transformer.wte",
    r"model\.norm": "model.transformer.ln_f",
    r"lm_head": "model.transformer.ff_out",
    r"model\.layers": "model.transformer.blocks",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ff_norm",
    r"o_proj": "attn_out",
    r"gate_proj": "ff_proj",
    r"down_proj": "ff_out",
    r"self_attn\.|mlp\.": "",
}


def family_denoiser(folder: Path, family: str, **shape: Any) -> str:
    """Writes a model whose tokens are the bytes, an end and a mask. `shape` has stock keys, and may have a seed."""
    folder = Path(folder)
    transformers_equivalent(folder, family, **shape)
    if family in ENCODERS:
        return str(folder)

    settings = json.loads((folder / "config.json").read_text())
    settings |= {"rope_theta": settings.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    settings.pop("layer_types", None)
    if family == "llada":
        settings, weights = _llada_settings(settings), folder / "model.safetensors"
        save_file({llada_name(key): tensor.clone() for key, tensor in load_file(weights).items()}, weights)
    remote = {"auto_map": {"AutoConfig": "configuration_remote.Config", "AutoModel": "modeling_remote.Model"}}
    own = {key: shape.get(key, value) for key, value in _OWN_SETTINGS[family].items()}
    (folder / "config.json").write_text(json.dumps(settings | own | remote))
    return str(folder)


def transformers_equivalent(folder: Path, family: str, seed: int = 0, **shape: Any) -> str:
    """The weights of `family_denoiser`, as a checkpoint that a stock class of transformers loads."""
    shape = {"vocab_size": VOCAB_SIZE} | shape
    if family in ENCODERS:
        tiny_checkpoint(folder)  # for its tokenizer
        (folder / "generation_config.json").unlink()
        _masked_lm(family, seed, shape).save_pretrained(folder)
    else:
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA}}
        tiny_checkpoint(folder, BASE_MODEL_TYPES[family], seed, **rope | shape)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_special_tokens({"mask_token": MASK})
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_filter(folder: Path, first: Any, first_bias: Any, second: Any, second_bias: Any) -> str:
    zeros = np.zeros(len(first))
    weights = {"0.weight": first, "0.bias": zeros + first_bias, "2.weight": second, "2.bias": zeros + second_bias}
    folder.mkdir(exist_ok=True)
    (folder / FILE_NAME).write_bytes(filter_bytes({key: np.float32(own) for key, own in weights.items()}, ""))
    return str(folder)


def random_filter(folder: Path, width: int) -> str:
    """Passes some of a random model's proposals."""
    first, second = np.random.default_rng(0).normal(size=(2, width, width))
    return write_filter(folder, 20 * first, 0, second, 2)


def llada_name(key: str) -> str:
    for pattern, replacement in _LLADA_NAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def _llada_settings(llama: dict[str, Any]) -> dict[str, Any]:
    off = ["alibi", "include_bias", "include_qkv_bias", "attention_layer_norm", "input_emb_norm", "scale_logits"]
    return dict.fromkeys(off, False) | {
        "d_model": llama["hidden_size"],
        "n_layers": llama["num_hidden_layers"],
        "n_heads": llama["num_attention_heads"],
        "n_kv_heads": llama["num_key_value_heads"],
        "mlp_hidden_size": llama["intermediate_size"],
        "embedding_size": llama["vocab_size"],
        "max_sequence_length": llama["max_position_embeddings"],
        "weight_tying": llama["tie_word_embeddings"],
        "block_type": "llama",
        "layer_norm_type": "rms",
        "activation_type": "silu",
        "block_group_size": 1,
        "rope": True,
        "rope_full_precision": True,
        **{key: llama[key] for key in ("vocab_size", "rope_theta", "rms_norm_eps", "eos_token_id")},
    }


def _masked_lm(family: str, seed: int, shape: dict[str, Any]) -> Any:
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    positions = 514 if family == "roberta" else 512
    config = AutoConfig.for_model(
        family, **sizes | {"max_position_embeddings": positions, "initializer_range": 0.15} | shape
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return AutoModelForMaskedLM.from_config(config)
