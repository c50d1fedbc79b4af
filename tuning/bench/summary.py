"""From timed replies to one row of figures for each contender. Rates are pooled: all tokens over all seconds."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import TypeVar

import numpy as np

from outrider.tuning.bench.measure import RepeatedOutputs, TimedOutput
from outrider.tuning.bench.quality import Quality, QualityEvaluator, is_identical
from outrider.tuning.cost import Cost, mean_cost, total_gflops
from outrider.tuning.method_config import BASELINE

T = TypeVar("T", int, float)
_RESAMPLES = 1000
_MAX_CATEGORIES = 50  # the commonest, which get figures of their own
_PERCENTILES = (50, 90, 95, 99)
_COST_METRICS = ("gflops_per_reply", "flops_ratio", "seconds_per_reply")
_SCALAR_METRICS = (
    *("tokens_per_s", "speedup", "tokens_per_s_per_device", "tokens_per_pass", "identical", "draft_share"),
    *("score", "agreement", "score_loss", "memory_gb", *_COST_METRICS),
)
# Time to the first token, time for each token after it, the gap between a reply's pieces, and the whole request.
LATENCY_METRICS = tuple(f"{kind}_p{rank}_ms" for kind in ("ttft", "tpot", "gap", "latency") for rank in _PERCENTILES)
METRICS = (*_SCALAR_METRICS, *LATENCY_METRICS)


@dataclass(frozen=True)
class SummaryRow(Quality):
    method: str
    tokens_per_s: float | None  # None when no reply had a second token
    speedup: float | None
    speedup_interval: tuple[float, float] | None  # 95%, resampling prompts and repeats
    tokens_per_pass: float | None  # the target's own token and the prompt's pass included
    identical: float  # share of prompts whose ids, or for a server whose text, equal plain's in every repeat
    prefill_tokens_per_s: float | None
    tokens: int  # up to the stop
    target_passes: int | None  # a denoiser's rounds, however many branches each has
    drafted: int | None
    accepted: int | None
    draft_share: float | None  # of the decode time
    looping: int  # replies that mostly repeat themselves, which flatters every drafter
    failed: int  # kept out of the other figures
    speedup_by_category: dict[str, float | None]
    devices: int = 1
    tokens_per_s_per_device: float | None = None
    counters: dict[str, int] = field(default_factory=dict)  # the method's own, summed
    latency_ms: dict[str, float] = field(default_factory=dict)  # by the names in LATENCIES
    memory_gb: float | None = None  # weights, and the cache that the load needs, on the fullest device
    interval_by_category: dict[str, tuple[float, float] | None] = field(default_factory=dict)  # of the speed-up
    acceptance_by_position: list[float] = field(default_factory=list)  # share of rounds that kept 1, 2... or more
    time_split: dict[str, float] = field(default_factory=dict)  # seconds of queue, prefill, draft, verify and other
    cost: Cost = field(default_factory=dict)  # of the mean reply
    gflops_per_reply: float | None = None  # estimated, over all the roles
    flops_ratio: float | None = None  # to plain's, on the prompts that both answered
    seconds_per_reply: float | None = None  # from its arrival to its end

    @property
    def metrics(self) -> dict[str, float]:
        """Those that are single numbers, and are known."""
        values = {name: getattr(self, name) for name in _SCALAR_METRICS} | self.latency_ms
        return {name: value for name, value in values.items() if value is not None}


def is_minimized(figure: str) -> bool:
    """Whether less of it is better."""
    return figure in (*LATENCY_METRICS, *_COST_METRICS, "memory_gb", "score_loss")


def signed_value(figures: Mapping[str, float], name: str) -> float:
    return -math.inf if name not in figures else -figures[name] if is_minimized(name) else figures[name]


def summarize(
    replies: Mapping[str, RepeatedOutputs], categories: Sequence[str | None] = (), judge: QualityEvaluator | None = None
) -> list[SummaryRow]:
    return [summarize_method(name, own, replies[BASELINE], categories, judge) for name, own in replies.items()]


def summarize_method(
    name: str,
    own: RepeatedOutputs,
    baseline: RepeatedOutputs,
    categories: Sequence[str | None],
    judge: QualityEvaluator | None,
) -> SummaryRow:
    done = [reply for repeat in own for reply in repeat if isinstance(reply, TimedOutput)]
    ours, plain = _timings(own), _timings(baseline)
    tokens, passes = sum(reply.tokens for reply in done), _total(reply.target_passes for reply in done)
    same = [all(is_identical(*pair) for pair in pairs) for pairs in zip(*map(zip, own, baseline), strict=True)]
    common = {kind for kind, _ in Counter(filter(None, categories)).most_common(_MAX_CATEGORIES)}
    members = {
        kind: [own == kind for own in categories] for kind in dict.fromkeys(categories) if kind and kind in common
    }
    devices = max((reply.devices for reply in done), default=1)
    counted = dict.fromkeys(counter for reply in done for counter in reply.counters)
    cost, waits = (
        mean_cost([reply.cost for reply in done]),
        [reply.chunk_times_s[-1] for reply in done if reply.chunk_times_s],
    )
    return SummaryRow(
        method=name,
        tokens_per_s=_rate(ours),
        speedup=_speedup(ours, plain),
        speedup_interval=None if name == BASELINE else _speedup_interval(ours, plain),
        tokens_per_pass=_ratio(tokens, passes),
        identical=sum(same) / len(same),
        prefill_tokens_per_s=_ratio(
            sum(reply.prefill_tokens for reply in done), sum(reply.prefill_s for reply in done)
        ),
        tokens=tokens,
        target_passes=passes,
        drafted=_total(reply.drafted for reply in done),
        accepted=_total(reply.accepted for reply in done),
        draft_share=_ratio(_total(reply.draft_s for reply in done), ours[..., 1].sum()),
        looping=sum(_is_looping(reply.token_ids) for reply in done),
        failed=ours[..., 0].size - len(done),
        speedup_by_category={kind: _speedup(ours[:, mask], plain[:, mask]) for kind, mask in members.items()},
        devices=devices,
        tokens_per_s_per_device=_ratio(_rate(ours), devices),
        latency_ms=_latencies(done),
        memory_gb=max((reply.memory_gb or 0 for reply in done), default=0) or None,
        interval_by_category={kind: _speedup_interval(ours[:, mask], plain[:, mask]) for kind, mask in members.items()}
        if name != BASELINE
        else {},
        acceptance_by_position=_acceptance_by_position(done),
        time_split={part: sum(reply.time_split[part] for reply in done) for part in done[0].time_split} if done else {},
        counters={counter: sum(reply.counters.get(counter, 0) for reply in done) for counter in counted},
        cost=cost,
        gflops_per_reply=total_gflops(cost),
        flops_ratio=_flops_ratio(own, baseline),
        seconds_per_reply=_ratio(_total(waits), len(waits)),
        **vars(judge.evaluate(own, baseline) if judge else Quality()),
    )


def _flops_ratio(own: RepeatedOutputs, baseline: RepeatedOutputs) -> float | None:
    pairs = zip(chain(*own), chain(*baseline), strict=True)
    both = [(a.cost, b.cost) for a, b in pairs if isinstance(a, TimedOutput) and isinstance(b, TimedOutput)]
    return _ratio(
        total_gflops(mean_cost([ours for ours, _ in both])), total_gflops(mean_cost([plain for _, plain in both]))
    )


def _timings(replies: RepeatedOutputs) -> np.ndarray:
    """[repeat, prompt, (tokens, seconds)]"""
    return np.array(
        [[(r.timed_tokens, r.seconds) if isinstance(r, TimedOutput) else (0, 0) for r in own] for own in replies]
    )


def _rate(timings: np.ndarray) -> float | None:
    return _ratio(timings[..., 0].sum() or None, timings[..., 1].sum())


def _speedup(ours: np.ndarray, plain: np.ndarray) -> float | None:
    both = _succeeded_in_both(ours, plain)
    return _ratio(_rate(ours[:, both]), _rate(plain[:, both]))


def _speedup_interval(ours: np.ndarray, plain: np.ndarray) -> tuple[float, float] | None:
    """Prompts are resampled in pairs. Repeats are not, since the two sides ran at different times."""
    both = _succeeded_in_both(ours, plain)
    repeats, prompts, random = len(ours), int(both.sum()), np.random.default_rng(0)
    if not prompts:
        return None
    weights = random.multinomial(prompts, np.full(prompts, 1 / prompts), _RESAMPLES).astype(np.float32)
    rates = []
    for side in (ours, plain):
        turns = random.multinomial(repeats, np.full(repeats, 1 / repeats), _RESAMPLES)
        tokens, seconds = (((weights @ side[:, both, column].T) * turns).sum(1) for column in (0, 1))
        rates.append(tokens / seconds)
    speedups = rates[0][rates[1] > 0] / rates[1][rates[1] > 0]
    if not len(speedups) or np.ptp(speedups) < 1e-9:  # one measurement says nothing of its own noise
        return None
    low, high = np.percentile(speedups, [2.5, 97.5]).tolist()
    return low, high


def _succeeded_in_both(ours: np.ndarray, plain: np.ndarray) -> np.ndarray:
    """The prompts that both sides always answered, so that failing on a slow one gains nothing."""
    return np.minimum(ours[..., 1], plain[..., 1]).min(0) > 0


def _latencies(done: Sequence[TimedOutput]) -> dict[str, float]:
    pieces = [(reply.chunk_times_s, reply.tokens) for reply in done if reply.chunk_times_s]
    kinds = {
        "ttft": [times[0] for times, _ in pieces],
        "tpot": [(times[-1] - times[0]) / (tokens - 1) for times, tokens in pieces if min(tokens, len(times)) > 1],
        "gap": [after - before for times, _ in pieces for before, after in pairwise(times)],
        "latency": [times[-1] for times, _ in pieces],
    }
    return {
        f"{kind}_p{rank}_ms": 1e3 * value
        for kind, seconds in kinds.items()
        if seconds
        for rank, value in zip(_PERCENTILES, np.percentile(seconds, _PERCENTILES).tolist(), strict=True)
    }


def _acceptance_by_position(done: Sequence[TimedOutput]) -> list[float]:
    kept = np.bincount([beat.accepted for reply in done for beat in reply.rounds if beat.drafted or beat.accepted])
    return (kept[::-1].cumsum()[::-1][1:] / max(1, kept.sum())).tolist()


def _is_looping(ids: list[int]) -> bool:
    grams = list(zip(ids, ids[1:], ids[2:], ids[3:], strict=False))
    return len(grams) >= 24 and len(set(grams)) < len(grams) / 2


def _total(values: Iterable[T | None]) -> T | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return float(top / bottom) if top is not None and bottom else None
