"""OptScale: best of n, with only as many samples as should reach a goal.

A normal distribution, truncated to between 0 and 1, is fitted to the first few rewards by maximum likelihood.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import RewardOptions, candidates_option
from outrider.pipelines.search.search import Path, Search, Searching
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import option

_MIN_STD = 1e-6
_GRID_RADIUS = 12  # standard deviations


@dataclass(frozen=True)
class Options(RewardOptions):
    """The options of `optscale`."""

    n: int = candidates_option(16, "The most samples")
    first: int = option(4, "Initial samples, whose rewards are fitted", low=2, high=1024, search=(3, 8))
    goal: float = option(0.9, "The reward that the best sample should reach", low=0, high=1, search=(0.7, 0.99))
    confidence: float = option(0.95, "The desired probability of reaching the goal", low=0, high=1, search=(0.8, 0.99))


def prob_below(goal: float, rewards: Sequence[float]) -> float:
    """The probability that a new sample's reward is below `goal`, under the fitted distribution.

    For standardised rewards z, the log-density is `tilt * z - curvature * z**2`, with a curvature between 0 and 1/2.
    The best tilt for each curvature makes the mean 0, so bisection finds that tilt.
    """
    mean, std = float(np.mean(rewards)), float(np.std(rewards))
    if std < _MIN_STD:
        return float(mean < goal - _MIN_STD)
    edges = np.linspace(max(-mean / std, -_GRID_RADIUS), min((1 - mean) / std, _GRID_RADIUS), 1025)
    z, curvatures = (edges[1:] + edges[:-1]) / 2, np.linspace(0, 0.5, 51)
    tilts = np.zeros_like(curvatures)
    for halving in range(20):
        densities = np.exp(np.outer(tilts, z) - np.outer(curvatures, z**2))
        tilts -= np.sign(densities @ z) * _GRID_RADIUS / 2**halving
    best = densities[np.argmin(curvatures + np.log(densities.sum(1)))]
    return float(np.interp((goal - mean) / std, edges, np.append(0, best.cumsum()) / best.sum()))


def search(work: Search, options: Options) -> Searching[Path]:
    replies = yield from work.rivals([work.root] * min(options.first, options.n))
    if len(replies) < options.n:
        rewards = yield from work.score(replies)
        if invalid := [reward for reward in rewards if not 0 <= reward <= 1]:
            raise InputError(f"optscale needs rewards between 0 and 1, and got {invalid[0]:g}. Rescale the reward.")
        below = prob_below(options.goal, rewards)
        needed = next((n for n in range(len(replies), options.n) if below**n <= 1 - options.confidence), options.n)
        replies += yield from work.extend([work.root] * (needed - len(replies)), **work.candidate_sampling)
    work.stats.count("samples", len(replies))
    return (yield from work.best(replies))


register_search(
    search,
    Options,
    name="optscale",
    summary="Best of n, where the first few rewards decide how many samples are needed to reach a goal.",
    paper="Wang et al., OptScale: Probabilistic Optimality for Inference-time Scaling",
    deviations="Only the variant with no trained predictor is built.",
)
