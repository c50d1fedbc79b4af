"""How many requests a second one replica serves within a latency limit, from the loads that a sweep ran."""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from outrider.tuning.bench.summary import LATENCY_METRICS, SummaryRow
from outrider.tuning.results.schema import Results

MEAN_LATENCY = "seconds_per_reply"
_DEFAULT_SLOWDOWN = 2  # without a latency constraint, the limit is this many times the baseline's lone latency


class LatencyLimits(NamedTuple):
    """The highest allowed value of each latency metric."""

    limits: dict[str, float]
    is_default: bool

    def are_met_by(self, row: SummaryRow) -> bool:
        """A percentile that had too few requests to be reported does not count as met."""
        return not row.failed and all(row.metrics.get(name, float("inf")) <= top for name, top in self.limits.items())


class Capacity(NamedTuple):
    """The highest request rate at which a candidate met the latency limits."""

    requests_per_s: float
    concurrency: int
    is_highest_load: bool  # no higher concurrency was run, so the replica may hold more


def latency_limits(results: Results) -> LatencyLimits | None:
    """The sweep's latency constraints, or else a default. None if no loads were run."""
    if not results.by_concurrency:
        return None
    if given := {name: top for name, top in results.constraints.items() if name in (*LATENCY_METRICS, MEAN_LATENCY)}:
        return LatencyLimits(given, is_default=False)
    alone = results.by_concurrency[1][0].seconds_per_reply if 1 in results.by_concurrency else None
    return LatencyLimits({MEAN_LATENCY: _DEFAULT_SLOWDOWN * alone}, is_default=True) if alone else None


def mean_reply_tokens(results: Results, method: str) -> float | None:
    lengths = [each["tokens"] for each in results.final.requests if each["method"] == method and each.get("tokens")]
    return fmean(lengths) if lengths else None


def requests_per_s(results: Results, row: SummaryRow) -> float | None:
    """An estimate for a row of `by_concurrency`: its throughput, over the mean length of the candidate's replies."""
    length = mean_reply_tokens(results, row.method)
    return row.tokens_per_s / length if length and row.tokens_per_s else None


def rows_by_concurrency(results: Results, method: str) -> Mapping[int, SummaryRow]:
    return {level: row for level, rows in results.by_concurrency.items() for row in rows if row.method == method}


def capacity(results: Results, method: str, limits: LatencyLimits) -> Capacity | None:
    """None if the candidate met the limits at no load."""
    rows = rows_by_concurrency(results, method)
    rates = {level: requests_per_s(results, row) for level, row in rows.items() if limits.are_met_by(row)}
    found = [Capacity(rate, level, level == max(rows)) for level, rate in rates.items() if rate]
    return max(found, default=None)
