"""From logits to tokens, their confidences and their spreads.

A stage of sampling: biases, penalties and a grammar's bans.

A stage of sampling: top-k, top-p and min-p, as one threshold that is found without a sort.

Two stages of sampling that say how sure a draw is. They keep four figures for each tile, and no softmax.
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


def sample(logits: Tensor, draws: SamplingTensors, out: SamplerOutput) -> None:
    """Does what `sample_logits` does, for contiguous logits [rows, vocabulary] of any float type, which it leaves alone.

    The shapes in `out` say how many choices and alternatives to rank. Padding rows write nowhere.
    """
    edited = adjust_logits(logits, draws) if draws.adjusted else logits
    survey = compute_tile_stats(edited, draws)
    floors = find_thresholds(edited, draws, survey) if draws.filtered else None
    ranking = rank_tiles(edited, draws, out.tokens.shape[1], survey, floors)
    merge_tiles(edited, draws, ranking, out.tokens, out.confidences)
    if out.logprob_stats is not None:
        compute_logprob_stats(edited, draws, survey, ranking.masses, out.tokens, out.logprob_stats)
    if out.alternatives is not None and out.logprobs is not None:
        ranking = rank_tiles(logits, draws, out.alternatives.shape[1])
        merge_tiles(logits, draws, ranking, out.alternatives, out.logprobs, out.tokens)


def sample_reference(logits: Tensor, draws: SamplingTensors, out: SamplerOutput) -> None:
    alternatives = 0 if out.alternatives is None else out.alternatives.shape[1]
    for row, size, draw in draws.read():
        want = OutputSpec(
            [0], [draw], out.tokens.shape[1], alternatives, size, logprob_stats=out.logprob_stats is not None
        )
        readout = sample_logits(logits[row : row + 1], want)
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


def adjust_logits(logits: Tensor, draws: SamplingTensors) -> Tensor:
    """An edited copy, in float32."""
    edited = torch.empty_like(logits, dtype=torch.float32)
    _edit[(len(logits), lg.tiles_of(logits))](
        *(logits, edited, logits.shape[1]),
        *(draws.integers, draws.floats, draws.adjusted_ids, draws.adjustment_amounts, draws.token_bitmasks),
        **lg.BY_TILE,
    )
    return edited


@triton.jit(do_not_specialize=["integers", "reals", "edit_ids", "amounts", "allowed"])
def _edit(logits, edited, width, integers, reals, edit_ids, amounts, allowed):
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    integers += row * lg.INTEGERS
    size, word = tl.load(integers + lg.VOCABULARY), tl.load(integers + lg.FIRST_WORD)
    if size == 0:
        return
    ids, values = lg.load_tile(logits, row, width, size, tile)
    tl.store(edited + row * width + ids, _ban(values, ids, ids < size, allowed, word), ids < width)
    tl.debug_barrier()  # other threads now overwrite some of those

    first, repetition = tl.load(integers + lg.FIRST_EDIT), tl.load(reals + row * lg.REALS + lg.REPETITION)
    end = first + tl.load(integers + lg.EDITS)
    for start in range(first, end, 512):
        entry = start + tl.arange(0, 512)
        token = tl.load(edit_ids + entry, entry < end, -1)
        own = (token >= tile * lg.TILE) & (token < tl.minimum((tile + 1) * lg.TILE, size))
        score = tl.load(logits + row * width + token, own, 0).to(tl.float32) + tl.load(amounts + 3 * entry, own, 0)
        discouraged = tl.where(score > 0, tl.div_rn(score, repetition), score * repetition)
        score = tl.where(tl.load(amounts + 3 * entry + 1, own, 0) > 0, discouraged, score)
        score -= tl.load(amounts + 3 * entry + 2, own, 0)
        tl.store(edited + row * width + token, _ban(score, token, own, allowed, word), own)


@triton.jit
def _ban(values, ids, inside, allowed, word):
    """A ban does not hide a logit that is not finite, which is a fault of the model."""
    if word >= 0:
        bits = tl.load(allowed + word + (ids >> 5), inside, 0)
        values = tl.where((((bits >> (ids & 31)) & 1) == 0) & (values < lg.INFINITY), -lg.INFINITY, values)
    return values


_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def find_thresholds(logits: Tensor, draws: SamplingTensors, survey: Tensor) -> Tensor:
    """For each row, the least gap below the best logit that the three, in that order, let through. Ties stay."""
    floors = survey.new_empty(len(logits))
    _floor[(len(logits),)](
        *(logits, survey, floors, logits.shape[1], draws.integers, draws.floats),
        LANES=lg.lanes_for(logits),
        **lg.BY_ROW | {"num_warps": 16, "maxnreg": 128},
    )
    return floors


@triton.jit(do_not_specialize=["integers", "reals"])
def _floor(logits, survey, floors, width, integers, reals, LANES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    integers += row * lg.INTEGERS
    reals += row * lg.REALS
    size, top_k = tl.load(integers + lg.VOCABULARY), tl.load(integers + lg.TOP_K)
    if size == 0:
        return
    temperature, top_p, min_p = tl.load(reals + lg.TEMPERATURE), tl.load(reals + lg.TOP_P), tl.load(reals + lg.MIN_P)
    peak = tl.max(lg.load_figure(survey, row, width, lg.PEAK, -lg.INFINITY, LANES))
    floor = tl.full([], _LOWEST, tl.float32)
    if (temperature > 0) & (tl.abs(peak) < lg.INFINITY):
        source = (logits, row, width, size, peak)
        if (top_k > 0) & (top_k < size):
            floor = _raise(source, floor, 0.0, top_k.to(tl.float32), 0.0)
        if top_p < 1:
            floor = _raise(source, floor, 1 / temperature, 0.0, top_p)
        if min_p > 0:
            floor = tl.maximum(floor, temperature * tl.log(min_p))
    tl.store(floors + row, floor)


@triton.jit
def _raise(source, floor, coldness, amount, share):
    """The highest floor that keeps a weight of `amount`, plus `share` of what `floor` keeps.

    It bisects, and moves each bound on to the nearest gap that exists. So it stops when one value is left, which takes
    far fewer reads of the row than a float has bits.
    """
    weight, low, _ = _weigh(source, floor, coldness)
    needed, high = amount + share * weight, tl.zeros([], tl.float32)
    while low < high:
        middle = 0.5 * low + 0.5 * high
        weight, above, under = _weigh(source, tl.where(middle > low, middle, high), coldness)
        low, high = tl.where(weight >= needed, above, low), tl.where(weight >= needed, high, under)
    return low


@triton.jit
def _weigh(source, floor, coldness):
    """The sum of exp(gap * coldness) from `floor` up, the least of those gaps, and the greatest of the others."""
    logits, row, width, size, peak = source
    weights = tl.zeros([lg.TILE], tl.float32)
    above, under = tl.zeros([lg.TILE], tl.float32), tl.full([lg.TILE], -lg.INFINITY, tl.float32)
    for tile in tl.range(tl.cdiv(size, lg.TILE), num_stages=4):
        gaps = lg.load_tile(logits, row, width, size, tile)[1] - peak
        kept = tl.where(gaps >= floor, gaps, 0)
        weights += tl.where(gaps >= floor, tl.exp(kept * coldness), 0)
        above, under = tl.minimum(above, kept), tl.maximum(under, tl.where(gaps >= floor, -lg.INFINITY, gaps))
    return tl.sum(weights), tl.min(above), tl.max(under)


def compute_tile_stats(logits: Tensor, draws: SamplingTensors) -> Tensor:
    """Of each tile: the two best logits, and over the gaps below the best, the sums of exp(gap) and gap * exp(gap)."""
    survey = logits.new_empty((len(logits), lg.tiles_of(logits), lg.FIGURES.value), dtype=torch.float32)
    _survey[survey.shape[:2]](logits, survey, logits.shape[1], draws.integers, **lg.BY_TILE)
    return survey


def compute_logprob_stats(
    logits: Tensor, draws: SamplingTensors, survey: Tensor, masses: Tensor, tokens: Tensor, out: Tensor
) -> None:
    """Fills `SamplerOutput.spreads`. `masses` are the tiles' own, from the ranking that gave the tokens."""
    _spread[(len(logits),)](
        *(logits, survey, masses, logits.shape[1], tokens, tokens.shape[1], out, draws.integers, draws.floats),
        LANES=lg.lanes_for(logits),
        **lg.BY_ROW,
    )


@triton.jit(do_not_specialize=["integers"])
def _survey(logits, survey, width, integers):
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    size = tl.load(integers + row * lg.INTEGERS + lg.VOCABULARY)
    if size == 0:
        return
    _, values = lg.load_tile(logits, row, width, size, tile)
    peak, runner_up = _best_two(values)
    gaps = lg.below(values, peak)
    weights = tl.exp(gaps)
    survey += (row * tl.num_programs(1) + tile) * lg.FIGURES
    tl.store(survey + lg.PEAK, peak)
    tl.store(survey + lg.RUNNER_UP, runner_up)
    tl.store(survey + lg.TOTAL, tl.sum(weights))
    tl.store(survey + lg.DEPTH, tl.sum(_weighted(weights, gaps)))


@triton.jit(do_not_specialize=["tokens", "choices", "out", "integers", "reals"])
def _spread(logits, survey, masses, width, tokens, choices, out, integers, reals, LANES: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if tl.load(integers + row * lg.INTEGERS + lg.VOCABULARY) == 0:
        return
    peaks = lg.load_figure(survey, row, width, lg.PEAK, -lg.INFINITY, LANES)
    peak, runner_up = _best_two(peaks)
    runner_up = tl.maximum(runner_up, tl.max(lg.load_figure(survey, row, width, lg.RUNNER_UP, -lg.INFINITY, LANES)))
    gaps = lg.below(peaks, peak)
    shrink = tl.exp(gaps)
    totals = shrink * lg.load_figure(survey, row, width, lg.TOTAL, 0, LANES)
    depth = tl.sum(shrink * lg.load_figure(survey, row, width, lg.DEPTH, 0, LANES) + _weighted(totals, gaps))
    total = tl.sum(totals)
    likeliest = -tl.log(total)

    token = tl.maximum(tl.load(tokens + row * choices), 0)
    gap = lg.below(tl.load(logits + row * width + token).to(tl.float32), peak)
    temperature, chance = tl.load(reals + row * lg.REALS + lg.TEMPERATURE), 0.0
    if temperature > 0:
        tile, tiles = tl.arange(0, LANES), tl.cdiv(width, lg.TILE)
        chance = gap / temperature - tl.log(tl.sum(tl.load(masses + row * tiles + tile, tile < tiles, 0)))
    out += 5 * row
    tl.store(out, gap + likeliest)
    tl.store(out + 1, likeliest)
    tl.store(out + 2, lg.below(runner_up, peak) + likeliest)
    tl.store(out + 3, -depth / total - likeliest)
    tl.store(out + 4, chance)


@triton.jit
def _best_two(values):
    best = tl.max(values)
    tied = tl.sum((values == best).to(tl.int32)) > 1
    return best, tl.where(tied, best, tl.max(tl.where(values < best, values, -lg.INFINITY)))


@triton.jit
def _weighted(weights, gaps):
    return weights * tl.where(weights > 0, gaps, 0)  # a banned token would give 0 * infinity
