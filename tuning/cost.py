"""What a reply cost: the tokens that each role computed, and an estimate of their arithmetic."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from outrider.pipelines.engine.outputs import Stats
from outrider.pipelines.workers.spec import ModelInfo

ROLES = ("target", "draft", "reward")
TOKEN_KEYS, FLOPS_KEYS = (tuple(f"{role}_{unit}" for role in ROLES) for unit in ("tokens", "flops"))
COST_KEYS = (*TOKEN_KEYS, *FLOPS_KEYS)

Cost = dict[str, float]  # by those names. It is empty for another engine's reply


def request_cost(stats: Stats, loaded: Mapping[str, ModelInfo]) -> Cost:
    """The prompt and discarded work count. A search has kept its own bill, since two models may draft for it."""
    priced = {
        f"{role}_flops": stats[f"{role}_tokens"] * loaded[role].flops_per_token for role in ROLES if role in loaded
    }
    return {name: stats.get(name, priced.get(name, 0)) for name in COST_KEYS}


def mean_cost(costs: Sequence[Cost]) -> Cost:
    return {name: fmean(cost[name] for cost in costs) for name in COST_KEYS} if costs and all(costs) else {}


def total_gflops(cost: Cost) -> float | None:
    """Of all the roles together, if they are known."""
    return sum(cost.get(name, 0) for name in FLOPS_KEYS) / 1e9 or None
