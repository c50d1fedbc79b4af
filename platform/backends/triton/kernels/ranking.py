"""Two stages of sampling: each tile ranks its own tokens under the noise, and a merge ranks the row's.

A score and its id are packed into one int64 *mark*, whose order is the ranking's: the lower id wins a tie.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.platform.backends.triton.kernels import logit_tiles as lg
from outrider.platform.backends.triton.kernels.sampling_tensors import SamplingTensors

_LAST = tl.constexpr(2**31 - 1)
_NO_MARK = tl.constexpr(-0x7F800001 << 32)  # minus infinity, at the last id


class TileRanking(NamedTuple):
    marks: Tensor  # [rows, tiles, count], best first
    totals: Tensor  # [rows, tiles]: the sum of exp(score - the tile's best score)
    masses: Tensor  # [rows, tiles]: with a temperature, the sum of exp(gap / temperature) over what the filters keep


def rank_tiles(
    logits: Tensor, draws: SamplingTensors, count: int, survey: Tensor | None = None, floors: Tensor | None = None
) -> TileRanking:
    """With no survey, it ranks the logits as they are."""
    grid = len(logits), lg.tiles_of(logits)
    totals, masses = (logits.new_empty(grid, dtype=torch.float32) for _ in range(2))
    ranking = TileRanking(logits.new_empty((*grid, count), dtype=torch.int64), totals, masses)
    _rank[grid](
        *(logits, survey, floors, *ranking, logits.shape[1], count, draws.integers, draws.floats),
        LANES=lg.lanes_for(logits),
        **lg.BY_TILE,
    )
    return ranking


def merge_tiles(
    logits: Tensor,
    draws: SamplingTensors,
    ranking: TileRanking,
    ids: Tensor,
    values: Tensor,
    drawn: Tensor | None = None,
) -> None:
    """Writes each row's best ids and their softmax. Given `drawn` tokens, it writes logarithms, and last theirs."""
    _merge[(len(logits),)](
        *(logits, ranking.marks, ranking.totals, logits.shape[1], ids.shape[1], ids, values, draws.integers),
        *(drawn, 0 if drawn is None else drawn.stride(0)),
        LANES=lg.lanes_for(logits),
        **lg.BY_ROW,
    )


@triton.jit
def uniform(ids, key_low, key_high):
    """The same bits as in `readout.gumbel`."""
    bits = _scramble(_scramble(ids.to(tl.uint32) + key_low.to(tl.uint32)) ^ key_high.to(tl.uint32))
    return ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit(do_not_specialize=["count", "integers", "reals"])
def _rank(logits, survey, floors, marks, totals, masses, width, count, integers, reals, LANES: tl.constexpr):
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    integers += row * lg.INTEGERS
    size, cell = tl.load(integers + lg.VOCABULARY), row * tl.num_programs(1) + tile
    if size == 0:
        return
    ids, scores = lg.load_tile(logits, row, width, size, tile)
    if survey is not None:
        temperature = tl.load(reals + row * lg.REALS + lg.TEMPERATURE)
        if temperature > 0:
            gaps = lg.below(scores, tl.max(lg.load_figure(survey, row, width, lg.PEAK, -lg.INFINITY, LANES)))
            if floors is not None:
                gaps = tl.where(gaps < tl.load(floors + row), -lg.INFINITY, gaps)
            tl.store(masses + cell, tl.sum(tl.exp(gaps / temperature)))
            noise = -tl.log(-tl.log(uniform(ids, tl.load(integers + lg.KEY_LOW), tl.load(integers + lg.KEY_HIGH))))
            scores = gaps + temperature * noise
    tl.store(totals + cell, tl.sum(tl.exp(lg.below(scores, tl.max(scores)))))
    left = _mark(scores, ids)
    for rank in range(count):
        best = tl.max(left)
        tl.store(marks + cell * count + rank, best)
        left = tl.where(left == best, _NO_MARK, left)


@triton.jit(do_not_specialize=["count", "ids", "values", "integers", "drawn", "drawn_stride"])
def _merge(logits, marks, totals, width, count, ids, values, integers, drawn, drawn_stride, LANES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    size = tl.load(integers + row * lg.INTEGERS + lg.VOCABULARY)
    if size == 0:
        return
    tiles = tl.cdiv(width, lg.TILE)
    cell, inside = row * tiles + tl.arange(0, LANES), tl.arange(0, LANES) < tiles
    peaks = _score(tl.load(marks + cell * count, inside, _NO_MARK))
    peak = tl.max(peaks)
    log_total = tl.log(tl.sum(tl.load(totals + cell, inside, 0) * tl.exp(lg.below(peaks, peak))))
    taken = tl.zeros([LANES], tl.int32)
    for rank in range(count):
        heads = tl.load(marks + cell * count + taken, inside, _NO_MARK)
        best = tl.max(heads)
        taken += (heads == best).to(tl.int32)
        token, logprob = tl.minimum(best.to(tl.int32) ^ _LAST, size - 1), lg.below(_score(best), peak) - log_total
        if drawn is None:
            token = tl.where((rank > 0) | (tl.abs(peak) < lg.INFINITY), token, -1)
            tl.store(values + row * count + rank, tl.exp(logprob))
        else:
            tl.store(values + row * (count + 1) + rank, logprob)
        tl.store(ids + row * count + rank, token)
    if drawn is not None:
        logit = tl.load(logits + row * width + tl.maximum(tl.load(drawn + row * drawn_stride), 0)).to(tl.float32)
        tl.store(values + row * (count + 1) + count, lg.below(logit, peak) - log_total)


@triton.jit
def _mark(scores, ids):
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # the two zeros tie
    return (_ordered(bits).to(tl.int64) << 32) | (ids ^ _LAST).to(tl.int64)


@triton.jit
def _score(marks):
    return _ordered((marks >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits):
    """Turns the bits of floats into integers of the same order, and back."""
    return bits ^ ((bits >> 31) & _LAST)
