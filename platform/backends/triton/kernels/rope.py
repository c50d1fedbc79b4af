"""The head norms, the rotary embedding and the write to the cache, in one launch."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from outrider.platform.backends.triton.kernels.attention_metadata import AttentionMetadata

_HEADS = 8  # for each Triton program


@dataclass(frozen=True)
class Rope:
    """The rotary embedding, and the norms that come before it. Give both norm weights or neither."""

    inv_freq: Tensor  # float32
    scale: float
    q_norm_weight: Tensor | None = None
    k_norm_weight: Tensor | None = None
    epsilon: float = 0.0


def rope_store(qkv: Tensor, cache: Tensor, batch: AttentionMetadata, rope: Rope) -> None:
    """Norms and rotates the queries and keys of `qkv` in place, and stores each row's keys and values at its slot.

    `qkv` is [rows, (heads + 2 * kv_heads) * dim], and `cache` one layer's [2, slots, kv_heads, dim]. Both are
    contiguous. Padding rows write nowhere.
    """
    kv_heads, dim = cache.shape[2:]
    every = qkv.shape[1] // dim
    _rope_store[(len(qkv), triton.cdiv(every, _HEADS))](
        *(qkv, cache[0], cache[1], batch.positions, batch.slots, rope.inv_freq),
        *(rope.q_norm_weight, rope.k_norm_weight, float(rope.scale), float(rope.epsilon)),
        HEADS=every - 2 * kv_heads,
        KV_HEADS=kv_heads,
        HALF=dim // 2,
        BLOCK_HEADS=_HEADS,
        BLOCK_HALF=triton.next_power_of_2(dim // 2),
        enable_fp_fusion=True,
    )


def rope_store_reference(qkv: Tensor, cache: Tensor, batch: AttentionMetadata, rope: Rope) -> None:
    kv_heads, dim = cache.shape[2:]
    rows = (batch.slots >= 0).nonzero()[:, 0]
    heads = qkv[rows].unflatten(1, (-1, dim)).float()
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    angles = batch.positions[rows, None, None] * rope.inv_freq
    cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
    for part, weight in ((queries, rope.q_norm_weight), (keys, rope.k_norm_weight)):
        normed = part if weight is None else functional.rms_norm(part, [dim], weight.float(), rope.epsilon)
        low, high = normed.chunk(2, -1)
        part.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin), -1))
    qkv[rows] = heads.flatten(1).to(qkv.dtype)
    cache[:, batch.slots[rows].long()] = torch.stack((keys, values)).to(cache.dtype)


@triton.jit(do_not_specialize=["positions", "slots"])
def _rope_store(
    qkv, key_cache, value_cache, positions, slots, inv_freq, q_norm_weight, k_norm_weight, scale, epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    if slot < 0:
        return
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    paired = pair < HALF
    inside = paired & (head < HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    cells = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + pair
    low, high = tl.load(cells, inside, 0), tl.load(cells + HALF, inside, 0)
    stored = value_cache + (slot * KV_HEADS + head - HEADS - KV_HEADS) * 2 * HALF + pair
    tl.store(stored, low, inside & is_value)
    tl.store(stored + HALF, high, inside & is_value)

    low, high = low.to(tl.float32), high.to(tl.float32)
    if q_norm_weight is not None:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + epsilon)
        low *= shrink * _norm_weight(q_norm_weight + pair, k_norm_weight + pair, paired, is_query)
        high *= shrink * _norm_weight(q_norm_weight + HALF + pair, k_norm_weight + HALF + pair, paired, is_query)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(inv_freq + pair, paired, 0)
    cos, sin = tl.cos(angle) * scale, tl.sin(angle) * scale
    low, high = low * cos - high * sin, high * cos + low * sin

    tl.debug_barrier()  # with small heads several threads read one cell, and all must do so before it changes
    tl.store(cells, low, inside & ~is_value)
    tl.store(cells + HALF, high, inside & ~is_value)
    stored = key_cache + (slot * KV_HEADS + head - HEADS) * 2 * HALF + pair
    tl.store(stored, low, inside & ~is_query & ~is_value)
    tl.store(stored + HALF, high, inside & ~is_query & ~is_value)


@triton.jit
def _norm_weight(of_queries, of_keys, inside, is_query):
    return tl.where(is_query, tl.load(of_queries, inside, 0).to(tl.float32), tl.load(of_keys, inside, 0).to(tl.float32))
