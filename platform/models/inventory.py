"""The tensors that a native decoder's config calls for."""

from typing import Any

NATIVE_TYPES = {"llama", "mistral", "qwen2", "qwen3"}
TIED = ("model.embed_tokens.weight", "lm_head.weight")  # where they are tied, a file may hold either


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
    return [*TIED, *inner, "model.norm.weight"]
