"""The cost of a request: the tokens that each role's model computed, and an estimate of the FLOPs."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from outrider.pipelines.engine.outputs import Stats
from outrider.pipelines.workers.spec import ModelInfo

ROLES = ("target", "draft", "reward")
TOKEN_KEYS, FLOPS_KEYS = (tuple(f"{role}_{unit}" for role in ROLES) for unit in ("tokens", "flops"))
COST_KEYS = (*TOKEN_KEYS, *FLOPS_KEYS)

Cost = dict[str, float]  # keyed by COST_KEYS; empty for a reply from a peer or an endpoint


def request_cost(stats: Stats, model_info: Mapping[str, ModelInfo]) -> Cost:
    """Counts the prompt and discarded tokens too. A search reports its own FLOPs, since two models may draft for it."""
    estimates = {
        f"{role}_flops": stats[f"{role}_tokens"] * model_info[role].flops_per_token
        for role in ROLES
        if role in model_info
    }
    return {name: stats.get(name, estimates.get(name, 0)) for name in COST_KEYS}


def mean_cost(costs: Sequence[Cost]) -> Cost:
    return {name: fmean(cost[name] for cost in costs) for name in COST_KEYS} if costs and all(costs) else {}


def total_gflops(cost: Cost) -> float | None:
    """The GFLOPs of all roles together, or None if they are unknown."""
    return sum(cost.get(name, 0) for name in FLOPS_KEYS) / 1e9 or None
