"""Decoder layers that read the target's hidden states: EAGLE's, Hydra++'s prefix layer, and Kangaroo's adapter."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from outrider.platform.models import ops
from outrider.platform.models.architectures.base import head_dim
from outrider.platform.models.builder import buffer_widths, rope_frequencies
from outrider.platform.models.draft.head import HeadReader
from outrider.platform.models.ops import Buffer, Linear, Op, Program, RMSNorm


class DecoderLayers:
    """Llama layers and a final norm, whose tensors are checked when this object is made, and are not copied.

    `config` has the sizes, the RoPE and the norm epsilon under transformers' names. With an `intermediate_size` of 0
    the layers have no MLP.
    """

    # A subclass sets these before it calls `__init__`.
    allows_bias, has_final_norm = False, True
    qk_norms: tuple[str, ...] = ()
    sliding_windows: Mapping[int, int | None] = {}  # by layer

    def __init__(self, reader: HeadReader, config: Any, num_layers: int, prefix: str = "") -> None:
        self._reader, self._config, self._prefix, self._widths = reader, config, prefix, buffer_widths(config)
        self.num_layers, self.hidden_size = num_layers, config.hidden_size
        self.tensors: dict[str, Tensor] = {}
        list(self._ops(None, dry=True))

    def program(self, max_model_len: int, lm_head: Tensor | None = None) -> Program:
        """Returns a program that takes hidden states, and gives logits if there is an `lm_head`."""
        frequencies, rope_scale = rope_frequencies(self._config)
        return Program(
            layers=range(self.num_layers),
            num_heads=self._config.num_attention_heads,
            num_kv_heads=self._config.num_key_value_heads,
            head_dim=head_dim(self._config),
            widths=self._widths | {Buffer.LOGITS: 1 if lm_head is None else len(lm_head)},
            rms_norm_eps=self._config.rms_norm_eps,
            inv_freq=frequencies,
            rope_scale=rope_scale,
            max_model_len=max_model_len,
            embedding=None,
            output=Buffer.NORMED if self.has_final_norm else Buffer.LOGITS,
            ops=self._ops(lm_head, dry=False),
        )

    def norm_weight(self, name: str, size: int | None = None) -> Tensor:
        return self._take(f"{name}.weight", size or self.hidden_size)

    def _ops(self, lm_head: Tensor | None, dry: bool) -> Iterator[Op]:
        width, inner, queries = self.hidden_size, self._widths[Buffer.ACTIVATED], self._widths[Buffer.ATTENDED]
        for layer in range(self.num_layers):
            attention, mlp = f"layers.{layer}.self_attn.", f"layers.{layer}.mlp."
            yield ops.CaptureHidden(Buffer.HIDDEN, layer)
            yield from self._qkv_ops(layer, dry)
            qk_norms = [self.norm_weight(attention + name, head_dim(self._config)) for name in self.qk_norms]
            yield ops.RopeAndCache(Buffer.QKV, layer, *qk_norms)
            yield ops.Attention(Buffer.QKV, Buffer.ATTENDED, layer, self.sliding_windows.get(layer))
            if layer == self.num_layers - 1:
                yield ops.SelectRows((Buffer.HIDDEN, Buffer.ATTENDED), unless_captured=self.num_layers)
            yield Linear(Buffer.ATTENDED, Buffer.HIDDEN, *self._fused(attention, queries, dry, o_proj=width), True)
            if inner:
                yield self._norm(f"layers.{layer}.post_attention_layernorm")
                gate_up = self._fused(mlp, width, dry, gate_proj=inner, up_proj=inner)
                yield Linear(Buffer.NORMED, Buffer.GATE_UP, *gate_up)
                yield ops.SiluAndMul(Buffer.GATE_UP, Buffer.ACTIVATED)
                yield Linear(Buffer.ACTIVATED, Buffer.HIDDEN, *self._fused(mlp, inner, dry, down_proj=width), True)
        yield ops.CaptureHidden(Buffer.HIDDEN, self.num_layers)
        yield ops.SelectRows((Buffer.HIDDEN,))
        if self.has_final_norm:
            yield self._norm("norm")
        if lm_head is not None:
            yield Linear(Buffer.NORMED if self.has_final_norm else Buffer.HIDDEN, Buffer.LOGITS, lm_head)

    def _qkv_ops(self, layer: int, dry: bool) -> Iterator[Op]:
        yield self._norm(f"layers.{layer}.input_layernorm")
        yield Linear(Buffer.NORMED, Buffer.QKV, *self._qkv(layer, self.hidden_size, dry))

    def _qkv(self, layer: int, inputs: int, dry: bool) -> tuple[Tensor, Tensor | None]:
        queries, keys = self._widths[Buffer.ATTENDED], self._config.num_key_value_heads * head_dim(self._config)
        return self._fused(f"layers.{layer}.self_attn.", inputs, dry, q_proj=queries, k_proj=keys, v_proj=keys)

    def _fused(self, module: str, inputs: int, dry: bool, **outputs: int) -> tuple[Tensor, Tensor | None]:
        """Returns the weight and the bias of these projections as one. A `dry` call only checks the weights."""
        weights = [self._take(f"{module}{name}.weight", size, inputs) for name, size in outputs.items()]
        is_biased = self.allows_bias and any(f"{self._prefix}{module}{name}.bias" in self._reader for name in outputs)
        biases = [self._take(f"{module}{name}.bias", size) for name, size in outputs.items() if is_biased]
        return weights[0] if dry else torch.cat(weights), torch.cat(biases) if biases else None

    def _norm(self, name: str) -> RMSNorm:
        return RMSNorm(Buffer.HIDDEN, Buffer.NORMED, self.norm_weight(name))

    def _take(self, name: str, *shape: int) -> Tensor:
        self.tensors[name] = self._reader.take(self._prefix + name, *shape)
        return self.tensors[name]
