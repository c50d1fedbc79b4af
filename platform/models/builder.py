"""The native decoder: Llama, Mistral, Qwen2 and Qwen3, which differ only in biases, head norms and windows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.models.architectures.base import head_dim
from outrider.platform.models.ops import (
    Attention,
    Buffer,
    CaptureHidden,
    Collective,
    Linear,
    Op,
    Program,
    RMSNorm,
    RopeAndCache,
    SelectRows,
    SiluAndMul,
)
from outrider.platform.models.registry import is_native, sliding_window
from outrider.platform.models.sharding import UNSHARDED, Shard, tensor_parallel_sizes
from outrider.platform.models.weight_loader import AxisShard, WeightLoader

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class _Configured(Protocol):
    name: str
    config: Any


def check_shape(checkpoint: _Configured) -> None:
    """Refuses sizes that make no decoder, since the C kernels would trust them."""
    config = checkpoint.config
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    sizes = (heads, kv_heads, config.num_hidden_layers, config.hidden_size, config.intermediate_size, config.vocab_size)
    if min(sizes) < 1 or heads % kv_heads or head_dim(config) % 2:
        raise InputError(
            f"The sizes in config.json of {checkpoint.name} do not make a decoder. All must be positive, "
            "num_attention_heads a multiple of num_key_value_heads, and head_dim even."
        )


def check_native(checkpoint: Checkpoint, user: str, fix: str = "Choose another method for it.") -> None:
    if not is_native(checkpoint.config):
        raise InputError(
            f"{user} needs a Llama, Mistral, Qwen2 or Qwen3 model, and {checkpoint.name} "
            f"({checkpoint.config.model_type}) runs through transformers. {fix}"
        )
    check_shape(checkpoint)


def check_tensor_parallel(checkpoint: Checkpoint, ranks: int) -> None:
    config = checkpoint.config
    if ranks > 1 and (not is_native(config) or checkpoint.is_oracle):
        raise InputError(
            f"tensor_parallel needs a Llama, Mistral, Qwen2 or Qwen3 model, and {checkpoint.name} "
            f"({config.model_type}) does not run as one. Use pipeline_parallel."
        )
    if ranks > 1 and ranks not in (counts := tensor_parallel_sizes(config)):
        raise InputError(
            f"The {config.num_attention_heads} heads and {config.num_key_value_heads} key-value heads of "
            f"{checkpoint.name} do not divide over {ranks} ranks. "
            f"Set tensor_parallel to one of {', '.join(map(str, counts))}, or use pipeline_parallel."
        )


def check_self_drafting(method: str, config: DecoderConfig, checkpoint: Checkpoint) -> None:
    """Refuses a target whose weights and cache a drafter could not reach."""
    check_native(checkpoint, method, "Use a method such as auto.")
    if config.pipeline_parallel > 1 or config.tensor_parallel > 1:
        raise InputError(f"{method} needs the whole target on one device. Drop pipeline_parallel and tensor_parallel.")


def buffer_widths(config: Any, shard: Shard = UNSHARDED) -> dict[Buffer, int]:
    queries, keys, inner = map(len, _shares(config, shard))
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
    """The whole model, or the stage that holds only `layers`. With no `head` it gives states, and no logits."""
    config = checkpoint.config
    layers = range(config.num_hidden_layers) if layers is None else layers
    frequencies, rope_scale = rope_frequencies(config)
    list(_ops(checkpoint, layers, head, shard, dry=True))  # so that a misfit is found before any weight is read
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


def _ops(checkpoint: Checkpoint, layers: range, head: bool, shard: Shard, dry: bool = False) -> Iterator[Op]:
    config, weights = checkpoint.config, WeightLoader(checkpoint, dry)
    hidden, dim = config.hidden_size, head_dim(config)
    queries, keys, inner = (
        AxisShard(len(a), b) for a, b in zip(_shares(config, UNSHARDED), _shares(config, shard), strict=True)
    )
    stream = AxisShard(hidden, range(hidden))

    def spread(target: Buffer, prefix: str, **parts: AxisShard) -> Linear:
        """One product for all the named projections, of which a rank has some of the outputs."""
        return weights.linear(Buffer.NORMED, target, {prefix + name: own for name, own in parts.items()}, stream)

    def collect(source: Buffer, name: str, inputs: AxisShard) -> Iterator[Op]:
        """A rank has some of the inputs. Only the first adds the residual and the bias, so the sum has them once."""
        product = weights.linear(source, Buffer.HIDDEN, {name: stream}, inputs)
        yield replace(product, bias=None) if shard.rank else replace(product, accumulate=True)
        if shard.collectives:
            yield Collective(Buffer.HIDDEN, shard.collectives.sum)

    for index, layer in enumerate(layers):
        block = f"model.layers.{layer}."
        attention, mlp = f"{block}self_attn.", f"{block}mlp."
        head_norms = ("q_norm", "k_norm") if config.model_type == "qwen3" else ()
        yield CaptureHidden(index)
        yield RMSNorm(weights.vector(f"{block}input_layernorm.weight", hidden))
        yield spread(Buffer.QKV, attention, q_proj=queries, k_proj=keys, v_proj=keys)
        yield RopeAndCache(index, *(weights.vector(f"{attention}{name}.weight", dim) for name in head_norms))
        yield Attention(index, sliding_window(config, layer))
        if layer == layers[-1]:
            yield SelectRows(unless_captured=len(layers))
        yield from collect(Buffer.ATTENDED, f"{attention}o_proj", queries)
        yield RMSNorm(weights.vector(f"{block}post_attention_layernorm.weight", hidden))
        yield spread(Buffer.GATE_UP, mlp, gate_proj=inner, up_proj=inner)
        yield SiluAndMul()
        yield from collect(Buffer.ACTIVATED, f"{mlp}down_proj", inner)

    yield CaptureHidden(len(layers))
    yield SelectRows()
    if layers.stop == config.num_hidden_layers:
        yield RMSNorm(weights.vector("model.norm.weight", hidden))
        if head:
            tokens = AxisShard(config.vocab_size, shard.vocab_rows(config.vocab_size))
            weight, scales = weights.matrix(lm_head_name(checkpoint), tokens, stream)
            yield Linear(Buffer.NORMED, Buffer.LOGITS, weight, scales=scales)
            if shard.collectives:
                yield Collective(Buffer.LOGITS, shard.collectives.gather)


def _shares(config: Any, shard: Shard) -> tuple[range, range, range]:
    """A rank's rows of the queries', the keys' and the gate's matrices."""
    heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, head_dim(config)
    return shard.heads(heads, dim), shard.heads(kv_heads, dim), shard.mlp(config.intermediate_size)


def embedding_table(checkpoint: Checkpoint) -> torch.Tensor:
    config = checkpoint.config
    return checkpoint.read(_tied(checkpoint, _EMBEDDING, _HEAD), config.vocab_size, config.hidden_size)


def lm_head_name(checkpoint: Checkpoint) -> str:
    return _tied(checkpoint, _HEAD, _EMBEDDING)


def _tied(checkpoint: Checkpoint, key: str, twin: str) -> str:
    """Of two tied tensors, a file may hold either."""
    return twin if checkpoint.config.tie_word_embeddings and key not in checkpoint.tensors else key


def rope_frequencies(config: Any) -> tuple[torch.Tensor, float]:
    kind, dim = config.rope_parameters["rope_type"], head_dim(config)
    if kind == "default":
        return 1.0 / config.rope_parameters["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim), 1.0
    return ROPE_INIT_FUNCTIONS[kind](config)
