"""The sampler's ranking: each tile of logits ranks its own tokens under the noise, and a merge ranks the row's.

A score and its id are packed into one int64 sort key, in which the lower id wins a tie.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.platform.backends.triton.kernels import logit_tiles as lg
from outrider.platform.backends.triton.kernels.sampling_tensors import SamplingTensors

_LAST = tl.constexpr(2**31 - 1)
_NO_KEY = tl.constexpr(-0x7F800001 << 32)  # minus infinity, at the last id


class TileRanking(NamedTuple):
    """The best tokens of each tile, and the sums from which the merge computes their probabilities."""

    keys: Tensor  # [rows, tiles, count], best first
    totals: Tensor  # [rows, tiles]: the sum of exp(score - the tile's best score)
    masses: Tensor  # [rows, tiles]: with a temperature, the sum of exp(gap / temperature) over what the filters keep


def rank_tiles(
    logits: Tensor,
    sampling: SamplingTensors,
    count: int,
    tile_stats: Tensor | None = None,
    thresholds: Tensor | None = None,
) -> TileRanking:
    """Ranks `count` tokens in each tile. Without `tile_stats` it ranks the raw logits, with no noise or filters."""
    grid = len(logits), lg.tiles_of(logits)
    totals, masses = (logits.new_empty(grid, dtype=torch.float32) for _ in range(2))
    ranking = TileRanking(logits.new_empty((*grid, count), dtype=torch.int64), totals, masses)
    _rank[grid](
        *(logits, tile_stats, thresholds, *ranking, logits.shape[1], count, sampling.integers, sampling.floats),
        LANES=lg.lanes_for(logits),
        **lg.BY_TILE,
    )
    return ranking


def merge_tiles(
    logits: Tensor,
    sampling: SamplingTensors,
    ranking: TileRanking,
    ids: Tensor,
    values: Tensor,
    sampled: Tensor | None = None,
) -> None:
    """Writes each row's best ids and their softmax. With `sampled`, it writes logprobs, and that token's last."""
    _merge[(len(logits),)](
        *(logits, ranking.keys, ranking.totals, logits.shape[1], ids.shape[1], ids, values, sampling.integers),
        *(sampled, 0 if sampled is None else sampled.stride(0)),
        LANES=lg.lanes_for(logits),
        **lg.BY_ROW,
    )


@triton.jit
def uniform(ids, key_low, key_high):
    """The same bits as in the torch sampler's `gumbel_noise`."""
    bits = _scramble(_scramble(ids.to(tl.uint32) + key_low.to(tl.uint32)) ^ key_high.to(tl.uint32))
    return ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit(do_not_specialize=["count", "integers", "floats"])
def _rank(logits, tile_stats, thresholds, keys, totals, masses, width, count, integers, floats, LANES: tl.constexpr):
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    integers += row * lg.INTEGERS
    size, cell = tl.load(integers + lg.VOCAB_SIZE), row * tl.num_programs(1) + tile
    if size == 0:
        return
    ids, scores = lg.load_tile(logits, row, width, size, tile)
    if tile_stats is not None:
        temperature = tl.load(floats + row * lg.FLOATS + lg.TEMPERATURE)
        if temperature > 0:
            gaps = lg.below(scores, tl.max(lg.load_stat(tile_stats, row, width, lg.PEAK, -lg.INFINITY, LANES)))
            if thresholds is not None:
                gaps = tl.where(gaps < tl.load(thresholds + row), -lg.INFINITY, gaps)
            tl.store(masses + cell, tl.sum(tl.exp(gaps / temperature)))
            noise = -tl.log(-tl.log(uniform(ids, tl.load(integers + lg.KEY_LOW), tl.load(integers + lg.KEY_HIGH))))
            scores = gaps + temperature * noise
    tl.store(totals + cell, tl.sum(tl.exp(lg.below(scores, tl.max(scores)))))
    left = _sort_key(scores, ids)
    for rank in range(count):
        best = tl.max(left)
        tl.store(keys + cell * count + rank, best)
        left = tl.where(left == best, _NO_KEY, left)


@triton.jit(do_not_specialize=["count", "ids", "values", "integers", "sampled", "sampled_stride"])
def _merge(logits, keys, totals, width, count, ids, values, integers, sampled, sampled_stride, LANES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    size = tl.load(integers + row * lg.INTEGERS + lg.VOCAB_SIZE)
    if size == 0:
        return
    tiles = tl.cdiv(width, lg.TILE)
    cell, inside = row * tiles + tl.arange(0, LANES), tl.arange(0, LANES) < tiles
    peaks = _score(tl.load(keys + cell * count, inside, _NO_KEY))
    peak = tl.max(peaks)
    log_total = tl.log(tl.sum(tl.load(totals + cell, inside, 0) * tl.exp(lg.below(peaks, peak))))
    taken = tl.zeros([LANES], tl.int32)
    for rank in range(count):
        heads = tl.load(keys + cell * count + taken, inside, _NO_KEY)
        best = tl.max(heads)
        taken += (heads == best).to(tl.int32)
        token, logprob = tl.minimum(best.to(tl.int32) ^ _LAST, size - 1), lg.below(_score(best), peak) - log_total
        if sampled is None:
            token = tl.where((rank > 0) | (tl.abs(peak) < lg.INFINITY), token, -1)
            tl.store(values + row * count + rank, tl.exp(logprob))
        else:
            tl.store(values + row * (count + 1) + rank, logprob)
        tl.store(ids + row * count + rank, token)
    if sampled is not None:
        logit = tl.load(logits + row * width + tl.maximum(tl.load(sampled + row * sampled_stride), 0)).to(tl.float32)
        tl.store(values + row * (count + 1) + count, lg.below(logit, peak) - log_total)


@triton.jit
def _sort_key(scores, ids):
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # the two zeros tie
    return (_ordered(bits).to(tl.int64) << 32) | (ids ^ _LAST).to(tl.int64)


@triton.jit
def _score(keys):
    return _ordered((keys >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits):
    """Turns the bits of floats into integers of the same order, and back."""
    return bits ^ ((bits >> 31) & _LAST)
