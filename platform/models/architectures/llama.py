"""Llama, and the base of the architectures that differ from it only in details."""

from collections.abc import Iterator

from outrider.platform.models.architectures.base import Architecture, head_dim
from outrider.platform.models.ops import Attention, Buffer, Op, RMSNorm, RopeAndCache, SiluAndMul
from outrider.platform.models.weight_loader import LayerLoader

QKV_PROJECTIONS = [f"self_attn.{part}_proj" for part in "qkv"]
_ATTENTION_PROJECTIONS = [*QKV_PROJECTIONS, "self_attn.o_proj"]
_MLP_PROJECTIONS = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
_STATIC_ROPE = {"default", "linear", "llama3", "yarn", "dynamic"}  # "dynamic" changes only beyond max_model_len


class Llama(Architecture):
    """Pre-norm layers with rotary grouped-query attention and a SiLU-gated MLP."""

    model_type = "llama"
    qk_norms: tuple[str, ...] = ()  # the modules that norm each query head and each key head

    def is_supported(self) -> bool:
        return (
            self.config.hidden_act == "silu"
            and self.config.rope_parameters["rope_type"] in _STATIC_ROPE
            and self.config.rope_parameters.get("partial_rotary_factor", 1) == 1
        )

    def layer_tensor_names(self) -> list[str]:
        norms = ["input_layernorm", "post_attention_layernorm", *self.qk_norms]
        weights = [f"{module}.weight" for module in norms + _ATTENTION_PROJECTIONS + _MLP_PROJECTIONS]
        return weights + [f"{module}.bias" for module in self.biased_projections()]

    def biased_projections(self) -> list[str]:
        attention = _ATTENTION_PROJECTIONS if getattr(self.config, "attention_bias", False) else []
        return attention + (_MLP_PROJECTIONS if getattr(self.config, "mlp_bias", False) else [])

    def attention(self, layer: LayerLoader) -> Iterator[Op]:
        yield RMSNorm(Buffer.HIDDEN, Buffer.NORMED, layer.norm_weight("input_layernorm"))
        yield layer.column_parallel(Buffer.NORMED, Buffer.QKV, QKV_PROJECTIONS, [layer.queries, layer.keys, layer.keys])
        qk_norm_weights = [layer.norm_weight(module, head_dim(self.config)) for module in self.qk_norms]
        yield RopeAndCache(Buffer.QKV, layer.index_in_stage, *qk_norm_weights)
        yield Attention(Buffer.QKV, Buffer.ATTENDED, layer.index_in_stage, self.sliding_window(layer.index))
        yield from layer.row_parallel_residual(Buffer.ATTENDED, "self_attn.o_proj", layer.queries)

    def mlp(self, layer: LayerLoader) -> Iterator[Op]:
        yield RMSNorm(Buffer.HIDDEN, Buffer.NORMED, layer.norm_weight("post_attention_layernorm"))
        yield layer.column_parallel(Buffer.NORMED, Buffer.GATE_UP, _MLP_PROJECTIONS[:2], [layer.intermediate] * 2)
        yield SiluAndMul(Buffer.GATE_UP, Buffer.ACTIVATED)
        yield from layer.row_parallel_residual(Buffer.ACTIVATED, "mlp.down_proj", layer.intermediate)
