"""The sampler's kernels, from logits to tokens, confidences and logprob statistics.

The stages are: the adjustments; statistics for each tile of logits; top-k, top-p and min-p, as one threshold that is
found without a sort; the ranking of `ranking.py`; and the logprob statistics. None of them stores a softmax.
A *gap* is a logit minus the row's largest logit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.platform.backends.torch.sampler import sample_logits
from outrider.platform.backends.triton.kernels import logit_tiles as lg
from outrider.platform.backends.triton.kernels.ranking import merge_tiles, rank_tiles
from outrider.platform.backends.triton.kernels.sampling_tensors import SamplerOutput, SamplingTensors
from outrider.platform.core.segments import OutputSpec


def sample(logits: Tensor, sampling: SamplingTensors, out: SamplerOutput) -> None:
    """Does what `sample_logits` does, for contiguous logits [rows, vocab] of any float type. They are not changed.

    The shapes in `out` say how many candidates and alternatives to rank. Padding rows write nowhere.
    """
    adjusted = adjust_logits(logits, sampling) if sampling.adjusted else logits
    tile_stats = compute_tile_stats(adjusted, sampling)
    thresholds = find_thresholds(adjusted, sampling, tile_stats) if sampling.filtered else None
    ranking = rank_tiles(adjusted, sampling, out.tokens.shape[1], tile_stats, thresholds)
    merge_tiles(adjusted, sampling, ranking, out.tokens, out.confidences)
    if out.logprob_stats is not None:
        compute_logprob_stats(adjusted, sampling, tile_stats, ranking.masses, out.tokens, out.logprob_stats)
    if out.alternatives is not None and out.logprobs is not None:
        ranking = rank_tiles(logits, sampling, out.alternatives.shape[1])
        merge_tiles(logits, sampling, ranking, out.alternatives, out.logprobs, out.tokens)


def sample_reference(logits: Tensor, sampling: SamplingTensors, out: SamplerOutput) -> None:
    alternatives = 0 if out.alternatives is None else out.alternatives.shape[1]
    for row, size, metadata in sampling.read():
        spec = OutputSpec([0], [metadata], out.tokens.shape[1], alternatives, size, out.logprob_stats is not None)
        readout = sample_logits(logits[row : row + 1], spec)
        _put(out.tokens[row], readout.tokens[0])
        _put(out.confidences[row], readout.confidences[0])
        if out.alternatives is not None and out.logprobs is not None:
            _put(out.alternatives[row], list(readout.alternatives[0]))
            _put(out.logprobs[row], list(readout.alternatives[0].values()))
            out.logprobs[row, -1] = readout.logprobs[0]
        if out.logprob_stats is not None and readout.logprob_stats is not None:
            _put(out.logprob_stats[row], [*readout.logprob_stats[0].tolist(), readout.processed_logprobs[0]])


def _put(row: Tensor, values: list[int] | list[float]) -> None:
    row[: len(values)] = row.new_tensor(values)


def adjust_logits(logits: Tensor, sampling: SamplingTensors) -> Tensor:
    """A float32 copy of the logits with the biases, penalties and token bitmasks applied."""
    adjusted = torch.empty_like(logits, dtype=torch.float32)
    _adjust[(len(logits), lg.tiles_of(logits))](
        *(logits, adjusted, logits.shape[1], sampling.integers, sampling.floats),
        *(sampling.adjusted_ids, sampling.adjustment_amounts, sampling.token_bitmasks),
        **lg.BY_TILE,
    )
    return adjusted


@triton.jit(do_not_specialize=["integers", "floats", "adjusted_ids", "amounts", "bitmasks"])
def _adjust(logits, adjusted, width, integers, floats, adjusted_ids, amounts, bitmasks):
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    integers += row * lg.INTEGERS
    size, word = tl.load(integers + lg.VOCAB_SIZE), tl.load(integers + lg.FIRST_WORD)
    if size == 0:
        return
    ids, values = lg.load_tile(logits, row, width, size, tile)
    tl.store(adjusted + row * width + ids, _ban(values, ids, ids < size, bitmasks, word), ids < width)
    tl.debug_barrier()  # other threads now overwrite some of those

    first, repetition = tl.load(integers + lg.FIRST_ADJUSTMENT), tl.load(floats + row * lg.FLOATS + lg.REPETITION)
    end = first + tl.load(integers + lg.NUM_ADJUSTMENTS)
    for start in range(first, end, 512):
        entry = start + tl.arange(0, 512)
        token = tl.load(adjusted_ids + entry, entry < end, -1)
        own = (token >= tile * lg.TILE) & (token < tl.minimum((tile + 1) * lg.TILE, size))
        score = tl.load(logits + row * width + token, own, 0).to(tl.float32) + tl.load(amounts + 3 * entry, own, 0)
        penalized = tl.where(score > 0, tl.div_rn(score, repetition), score * repetition)
        score = tl.where(tl.load(amounts + 3 * entry + 1, own, 0) > 0, penalized, score)
        score -= tl.load(amounts + 3 * entry + 2, own, 0)
        tl.store(adjusted + row * width + token, _ban(score, token, own, bitmasks, word), own)


@triton.jit
def _ban(values, ids, inside, bitmasks, word):
    """A ban does not hide a logit that is not finite, which is a fault of the model."""
    if word >= 0:
        bits = tl.load(bitmasks + word + (ids >> 5), inside, 0)
        values = tl.where((((bits >> (ids & 31)) & 1) == 0) & (values < lg.INFINITY), -lg.INFINITY, values)
    return values


_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def find_thresholds(logits: Tensor, sampling: SamplingTensors, tile_stats: Tensor) -> Tensor:
    """For each row, the lowest gap that top-k, top-p and min-p, in that order, let through. Tied tokens all pass."""
    thresholds = tile_stats.new_empty(len(logits))
    _threshold[(len(logits),)](
        *(logits, tile_stats, thresholds, logits.shape[1], sampling.integers, sampling.floats),
        LANES=lg.lanes_for(logits),
        **lg.BY_ROW | {"num_warps": 16, "maxnreg": 128},
    )
    return thresholds


@triton.jit(do_not_specialize=["integers", "floats"])
def _threshold(logits, tile_stats, thresholds, width, integers, floats, LANES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    integers += row * lg.INTEGERS
    floats += row * lg.FLOATS
    size, top_k = tl.load(integers + lg.VOCAB_SIZE), tl.load(integers + lg.TOP_K)
    if size == 0:
        return
    temperature, top_p, min_p = tl.load(floats + lg.TEMPERATURE), tl.load(floats + lg.TOP_P), tl.load(floats + lg.MIN_P)
    peak = tl.max(lg.load_stat(tile_stats, row, width, lg.PEAK, -lg.INFINITY, LANES))
    threshold = tl.full([], _LOWEST, tl.float32)
    if (temperature > 0) & (tl.abs(peak) < lg.INFINITY):
        source = (logits, row, width, size, peak)
        if (top_k > 0) & (top_k < size):
            threshold = _raise_threshold(source, threshold, 0.0, top_k.to(tl.float32), 0.0)
        if top_p < 1:
            threshold = _raise_threshold(source, threshold, 1 / temperature, 0.0, top_p)
        if min_p > 0:
            threshold = tl.maximum(threshold, temperature * tl.log(min_p))
    tl.store(thresholds + row, threshold)


@triton.jit
def _raise_threshold(source, threshold, inv_temperature, amount, share):
    """The highest threshold that keeps a weight of `amount`, plus `share` of what `threshold` keeps.

    It bisects, and moves each bound on to the nearest gap that exists. So it stops when one value is left, which takes
    far fewer reads of the row than a float has bits.
    """
    weight, low, _ = _weigh(source, threshold, inv_temperature)
    needed, high = amount + share * weight, tl.zeros([], tl.float32)
    while low < high:
        middle = 0.5 * low + 0.5 * high
        weight, above, under = _weigh(source, tl.where(middle > low, middle, high), inv_temperature)
        low, high = tl.where(weight >= needed, above, low), tl.where(weight >= needed, high, under)
    return low


@triton.jit
def _weigh(source, threshold, inv_temperature):
    """The sum of exp(gap / temperature) from `threshold` up, the least of those gaps, and the greatest other gap."""
    logits, row, width, size, peak = source
    weights = tl.zeros([lg.TILE], tl.float32)
    above, under = tl.zeros([lg.TILE], tl.float32), tl.full([lg.TILE], -lg.INFINITY, tl.float32)
    for tile in tl.range(tl.cdiv(size, lg.TILE), num_stages=4):
        gaps = lg.load_tile(logits, row, width, size, tile)[1] - peak
        kept = tl.where(gaps >= threshold, gaps, 0)
        weights += tl.where(gaps >= threshold, tl.exp(kept * inv_temperature), 0)
        above, under = tl.minimum(above, kept), tl.maximum(under, tl.where(gaps >= threshold, -lg.INFINITY, gaps))
    return tl.sum(weights), tl.min(above), tl.max(under)


def compute_tile_stats(logits: Tensor, sampling: SamplingTensors) -> Tensor:
    """For each tile: the two best logits, and over its gaps, the sums of exp(gap) and gap * exp(gap)."""
    tile_stats = logits.new_empty((len(logits), lg.tiles_of(logits), lg.NUM_STATS.value), dtype=torch.float32)
    _tile_stats[tile_stats.shape[:2]](logits, tile_stats, logits.shape[1], sampling.integers, **lg.BY_TILE)
    return tile_stats


def compute_logprob_stats(
    logits: Tensor, sampling: SamplingTensors, tile_stats: Tensor, masses: Tensor, tokens: Tensor, out: Tensor
) -> None:
    """Fills `SamplerOutput.logprob_stats`. `masses` come from the ranking that gave the tokens."""
    _logprob_stats[(len(logits),)](
        *(logits, tile_stats, masses, logits.shape[1], tokens, tokens.shape[1], out),
        *(sampling.integers, sampling.floats),
        LANES=lg.lanes_for(logits),
        **lg.BY_ROW,
    )


@triton.jit(do_not_specialize=["integers"])
def _tile_stats(logits, tile_stats, width, integers):
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    size = tl.load(integers + row * lg.INTEGERS + lg.VOCAB_SIZE)
    if size == 0:
        return
    _, values = lg.load_tile(logits, row, width, size, tile)
    peak, runner_up = _best_two(values)
    gaps = lg.below(values, peak)
    weights = tl.exp(gaps)
    tile_stats += (row * tl.num_programs(1) + tile) * lg.NUM_STATS
    tl.store(tile_stats + lg.PEAK, peak)
    tl.store(tile_stats + lg.RUNNER_UP, runner_up)
    tl.store(tile_stats + lg.TOTAL, tl.sum(weights))
    tl.store(tile_stats + lg.WEIGHTED_GAPS, tl.sum(_weighted(weights, gaps)))


@triton.jit(do_not_specialize=["tokens", "num_ranks", "out", "integers", "floats"])
def _logprob_stats(logits, tile_stats, masses, width, tokens, num_ranks, out, integers, floats, LANES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if tl.load(integers + row * lg.INTEGERS + lg.VOCAB_SIZE) == 0:
        return
    peaks = lg.load_stat(tile_stats, row, width, lg.PEAK, -lg.INFINITY, LANES)
    peak, runner_up = _best_two(peaks)
    runner_up = tl.maximum(runner_up, tl.max(lg.load_stat(tile_stats, row, width, lg.RUNNER_UP, -lg.INFINITY, LANES)))
    gaps = lg.below(peaks, peak)
    shrink = tl.exp(gaps)
    totals = shrink * lg.load_stat(tile_stats, row, width, lg.TOTAL, 0, LANES)
    gap_sum = tl.sum(
        shrink * lg.load_stat(tile_stats, row, width, lg.WEIGHTED_GAPS, 0, LANES) + _weighted(totals, gaps)
    )
    total = tl.sum(totals)
    likeliest = -tl.log(total)

    token = tl.maximum(tl.load(tokens + row * num_ranks), 0)
    gap = lg.below(tl.load(logits + row * width + token).to(tl.float32), peak)
    temperature, processed_logprob = tl.load(floats + row * lg.FLOATS + lg.TEMPERATURE), 0.0
    if temperature > 0:
        tile, tiles = tl.arange(0, LANES), tl.cdiv(width, lg.TILE)
        processed_logprob = gap / temperature - tl.log(tl.sum(tl.load(masses + row * tiles + tile, tile < tiles, 0)))
    out += 5 * row
    tl.store(out, gap + likeliest)
    tl.store(out + 1, likeliest)
    tl.store(out + 2, lg.below(runner_up, peak) + likeliest)
    tl.store(out + 3, -gap_sum / total - likeliest)
    tl.store(out + 4, processed_logprob)


@triton.jit
def _best_two(values):
    best = tl.max(values)
    tied = tl.sum((values == best).to(tl.int32)) > 1
    return best, tl.where(tied, best, tl.max(tl.where(values < best, values, -lg.INFINITY)))


@triton.jit
def _weighted(weights, gaps):
    return weights * tl.where(weights > 0, gaps, 0)  # a banned token would give 0 * infinity
