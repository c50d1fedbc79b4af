"""The tensors that a native decoder's config calls for."""

from typing import Any

_STATIC_ROPE = {"default", "linear", "llama3", "yarn", "dynamic"}  # "dynamic" changes only beyond the window


def is_native(config: Any) -> bool:
    return (
        config.model_type in NATIVE_TYPES
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in _STATIC_ROPE
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
    )


def has_sliding_window(config: Any) -> bool:
    return any(sliding_window(config, layer) for layer in range(config.num_hidden_layers))


def sliding_window(config: Any, layer: int) -> int | None:
    if config.model_type == "mistral":
        return config.sliding_window
    slides = config.model_type != "llama" and config.layer_types[layer] == "sliding_attention"
    return config.sliding_window if slides else None


NATIVE_TYPES = {"llama", "mistral", "qwen2", "qwen3"}
TIED_WEIGHTS = ("model.embed_tokens.weight", "lm_head.weight")  # where they are tied, a file may hold either


def tensor_names(config: Any) -> list[str]:
    queries = [f"self_attn.{part}_proj" for part in "qkv"]
    attention, mlp = [*queries, "self_attn.o_proj"], [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    norms = ["input_layernorm", "post_attention_layernorm"]
    if config.model_type == "qwen3":
        norms += ["self_attn.q_norm", "self_attn.k_norm"]
    if config.model_type == "qwen2":
        biased = queries
    else:
        biased = attention if getattr(config, "attention_bias", False) else []
        biased = biased + (mlp if getattr(config, "mlp_bias", False) else [])
    layer = [f"{part}.weight" for part in norms + attention + mlp] + [f"{part}.bias" for part in biased]
    inner = [f"model.layers.{index}.{name}" for index in range(config.num_hidden_layers) for name in layer]
    return [*TIED_WEIGHTS, *inner, "model.norm.weight"]
