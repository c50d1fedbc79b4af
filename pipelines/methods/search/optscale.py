"""OptScale: best of n, with only as many samples as should reach a goal.

A normal distribution, truncated to between 0 and 1, is fitted to the first few rewards by maximum likelihood.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import RewardOptions, candidates_option
from outrider.pipelines.search.path import Path
from outrider.pipelines.search.search import Search, Searching
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import option

_NO_SPREAD = 1e-6
_REACH = 12  # standard deviations


@dataclass(frozen=True)
class Options(RewardOptions):
    n: int = candidates_option(16, "The most samples")
    first: int = option(4, "Samples that the fit is made from", low=2, high=1024, search=(3, 8))
    goal: float = option(0.9, "The reward that the best should reach", low=0, high=1, search=(0.7, 0.99))
    confidence: float = option(0.95, "How surely", low=0, high=1, search=(0.8, 0.99))


def prob_below(goal: float, rewards: Sequence[float]) -> float:
    """That another reward is, under the fitted distribution.

    In the rewards' standard units its log-density is `tilt * z - bend * z**2`, with a bend between 0 and 1/2. The best
    tilt for each bend makes the mean 0, so bisection finds it.
    """
    mean, spread = float(np.mean(rewards)), float(np.std(rewards))
    if spread < _NO_SPREAD:
        return float(mean < goal - _NO_SPREAD)
    edges = np.linspace(max(-mean / spread, -_REACH), min((1 - mean) / spread, _REACH), 1025)
    z, bends = (edges[1:] + edges[:-1]) / 2, np.linspace(0, 0.5, 51)
    tilts = np.zeros_like(bends)
    for halving in range(20):
        densities = np.exp(np.outer(tilts, z) - np.outer(bends, z**2))
        tilts -= np.sign(densities @ z) * _REACH / 2**halving
    best = densities[np.argmin(bends + np.log(densities.sum(1)))]
    return float(np.interp((goal - mean) / spread, edges, np.append(0, best.cumsum()) / best.sum()))


def search(work: Search, options: Options) -> Searching[Path]:
    replies = yield from work.rivals([work.root] * min(options.first, options.n))
    if len(replies) < options.n:
        rewards = yield from work.score(replies)
        if strays := [reward for reward in rewards if not 0 <= reward <= 1]:
            raise InputError(f"optscale needs rewards between 0 and 1, and got {strays[0]:g}. Rescale the reward.")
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
