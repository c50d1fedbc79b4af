"""Maps LLaDA's config keys and tensor names to Llama's, whose architecture it has."""

import json
from typing import Any

from outrider.platform.core.errors import InputError

_KEYS = {
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "mlp_hidden_size": "intermediate_size",
    "max_sequence_length": "max_position_embeddings",
    "weight_tying": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "rms_norm_eps": "rms_norm_eps",
}
# LLaDA's code has many switches, and is a Llama only with these values. `_STATED` differs from its defaults.
_STATED = {"block_type": "llama", "layer_norm_type": "rms", "activation_type": "silu", "rope": True}
_OFF = ("alibi", "include_bias", "include_qkv_bias", "attention_layer_norm", "input_emb_norm", "scale_logits")
_UNSTATED = dict.fromkeys((*_OFF, "multi_query_attention", "clip_qkv"), False) | {"block_group_size": 1}
_OUTER = {"model.embed_tokens": "wte", "model.norm": "ln_f", "lm_head": "ff_out"}
_INNER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "q_proj",
    "self_attn.k_proj": "k_proj",
    "self_attn.v_proj": "v_proj",
    "self_attn.o_proj": "attn_out",
    "post_attention_layernorm": "ff_norm",
    "mlp.gate_proj": "ff_proj",
    "mlp.up_proj": "up_proj",
    "mlp.down_proj": "ff_out",
}


def llama_settings(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    for key, needed in (_STATED | _UNSTATED).items():
        found = settings.get(key)
        if found != needed and (found is not None or key in _STATED):
            raise InputError(
                f"{name} sets {key} to {json.dumps(found)}, which is not supported. "
                f"Use a LLaDA with {key}: {json.dumps(needed)}, such as LLaDA-8B."
            )
    if absent := [key for key in (*_KEYS, "vocab_size") if settings.get(key) is None]:
        raise InputError(f"config.json of {name} has no {absent[0]}. Use the one that came with these weights.")
    return {llama_key: settings[key] for key, llama_key in _KEYS.items()} | {
        "num_key_value_heads": settings.get("n_kv_heads") or settings["n_heads"],
        "vocab_size": settings.get("embedding_size") or settings["vocab_size"],
        **{key: settings.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
    }


def stored_name(key: str) -> str:
    """LLaDA's name for a Llama's tensor."""
    module, _, kind = key.rpartition(".")
    if module in _OUTER:
        return f"model.transformer.{_OUTER[module]}.{kind}"
    layer, _, part = module.removeprefix("model.layers.").partition(".")
    return f"model.transformer.blocks.{layer}.{_INNER[part]}.{kind}" if part in _INNER else key
