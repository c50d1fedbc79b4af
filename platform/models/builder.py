"""Builds a native checkpoint's `Program`: the embedding, the architecture's layers, the final norm and the head."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.models import ops
from outrider.platform.models.architectures.base import head_dim
from outrider.platform.models.ops import Buffer, Program
from outrider.platform.models.registry import NATIVE_NAMES, TIED_WEIGHTS, architecture, is_native
from outrider.platform.models.sharding import UNSHARDED, Shard
from outrider.platform.models.weight_loader import AxisShard, LayerLoader, WeightLoader, sharded_axes

_EMBEDDING, _HEAD = TIED_WEIGHTS


class _Configured(Protocol):
    name: str
    config: Any


def check_shape(checkpoint: _Configured) -> None:
    """Refuses impossible sizes in the config, since the C kernels would trust them."""
    config = checkpoint.config
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    sizes = (heads, kv_heads, config.num_hidden_layers, config.hidden_size, config.intermediate_size, config.vocab_size)
    if min(sizes) < 1 or heads % kv_heads or head_dim(config) % 2:
        raise InputError(
            f"The sizes in config.json of {checkpoint.name} do not make a decoder. All must be positive, "
            "num_attention_heads a multiple of num_key_value_heads, and head_dim even."
        )


def check_native(checkpoint: Checkpoint, needed_by: str, fix: str = "Choose another method for it.") -> None:
    """Refuses a model that has no native architecture."""
    if not is_native(checkpoint.config):
        raise InputError(
            f"{needed_by} needs a {NATIVE_NAMES} model, and {checkpoint.name} "
            f"({checkpoint.config.model_type}) runs through transformers. {fix}"
        )
    check_shape(checkpoint)


def check_self_drafting(method: str, config: DecoderConfig, checkpoint: Checkpoint) -> None:
    """Refuses a target whose weights and cache a drafter could not reach."""
    check_native(checkpoint, method, "Use a method such as auto.")
    if config.pipeline_parallel > 1 or config.tensor_parallel > 1:
        raise InputError(f"{method} needs the whole target on one device. Drop pipeline_parallel and tensor_parallel.")


def buffer_widths(config: Any, shard: Shard = UNSHARDED) -> dict[Buffer, int]:
    queries, keys, inner = (len(axis.own) for axis in sharded_axes(config, shard))
    return {
        Buffer.HIDDEN: config.hidden_size,
        Buffer.NORMED: config.hidden_size,
        Buffer.QKV: queries + 2 * keys,
        Buffer.ATTENDED: queries,
        Buffer.GATE_UP: 2 * inner,
        Buffer.ACTIVATED: inner,
        Buffer.LOGITS: config.vocab_size,
    }


def decoder_program(
    checkpoint: Checkpoint, layers: range | None = None, head: bool = True, shard: Shard = UNSHARDED
) -> Program:
    """The whole model, or the stage that holds only `layers`. Without `head`, it gives hidden states and no logits."""
    config = checkpoint.config
    layers = range(config.num_hidden_layers) if layers is None else layers
    frequencies, rope_scale = rope_frequencies(config)
    list(_ops(checkpoint, layers, head, shard, dry=True))  # finds a missing or misshapen tensor before any is read
    return Program(
        layers=layers,
        num_heads=len(shard.heads(config.num_attention_heads)),
        num_kv_heads=len(shard.heads(config.num_key_value_heads)),
        head_dim=head_dim(config),
        widths=buffer_widths(config, shard),
        rms_norm_eps=config.rms_norm_eps,
        inv_freq=frequencies,
        rope_scale=rope_scale,
        max_model_len=checkpoint.max_model_len,
        embedding=embedding_table(checkpoint) if layers.start == 0 else None,
        output=Buffer.NORMED if layers.stop == config.num_hidden_layers else Buffer.HIDDEN,
        ops=_ops(checkpoint, layers, head, shard),
    )


def _ops(checkpoint: Checkpoint, layers: range, head: bool, shard: Shard, dry: bool = False) -> Iterator[ops.Op]:
    config, weights, model = checkpoint.config, WeightLoader(checkpoint, dry), architecture(checkpoint.config)
    for index, index_in_model in enumerate(layers):
        layer = LayerLoader(weights, config, shard, index_in_model, index)
        yield ops.CaptureHidden(Buffer.HIDDEN, index)
        for sublayer, sublayer_ops in enumerate((model.attention(layer), model.mlp(layer)), 2 * index):
            for op in sublayer_ops:
                yield replace(op, sublayer=sublayer)
                if isinstance(op, ops.Attention) and index_in_model == layers[-1]:  # the KV cache is now complete
                    yield ops.SelectRows((Buffer.HIDDEN, op.output), unless_captured=len(layers))

    yield ops.CaptureHidden(Buffer.HIDDEN, len(layers))
    yield ops.SelectRows((Buffer.HIDDEN,))
    if layers.stop == config.num_hidden_layers:
        hidden = config.hidden_size
        yield ops.RMSNorm(Buffer.HIDDEN, Buffer.NORMED, weights.vector("model.norm.weight", hidden))
        if head:
            tokens = AxisShard(config.vocab_size, shard.vocab_rows(config.vocab_size))
            weight, scales = weights.matrix(lm_head_name(checkpoint), tokens, AxisShard(hidden, range(hidden)))
            yield ops.Linear(Buffer.NORMED, Buffer.LOGITS, weight, scales=scales)
            if shard.collectives:
                yield ops.Collective(Buffer.LOGITS, shard.collectives.gather)


def embedding_table(checkpoint: Checkpoint) -> torch.Tensor:
    config = checkpoint.config
    return checkpoint.read(_tied(checkpoint, _EMBEDDING, _HEAD), config.vocab_size, config.hidden_size)


def lm_head_name(checkpoint: Checkpoint) -> str:
    return _tied(checkpoint, _HEAD, _EMBEDDING)


def _tied(checkpoint: Checkpoint, key: str, tied_key: str) -> str:
    """The name under which a tensor is stored. Of two tied tensors, a file may hold either."""
    return tied_key if checkpoint.config.tie_word_embeddings and key not in checkpoint.tensors else key


def rope_frequencies(config: Any) -> tuple[torch.Tensor, float]:
    """The inverse frequencies of the rotary embedding, and the factor on its sines and cosines."""
    kind, dim = config.rope_parameters["rope_type"], head_dim(config)
    if kind == "default":
        return 1.0 / config.rope_parameters["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim), 1.0
    return ROPE_INIT_FUNCTIONS[kind](config)
