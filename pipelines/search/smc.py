"""Sequential Monte Carlo over replies. A method gives only its proposal and what it aims at."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from outrider.pipelines.search.options import SearchOptions, candidates_option
from outrider.pipelines.search.path import Path
from outrider.pipelines.search.search import Search, Searching
from outrider.platform.settings.schema import option

ProposeFn = Callable[[list[Path]], Searching[list[Path]]]
LogWeightFn = Callable[[list[Path]], Searching[list[float]]]  # the log of aim over proposal, for each whole path


@dataclass(frozen=True)
class ParticleOptions(SearchOptions):
    particles: int = candidates_option(16, "Replies that grow side by side")
    block: int = option(32, "Tokens between chances to resample", low=1, high=1 << 20, search=(8, 64))
    resample_below: float = option(0.5, "This effective share of the particles; 0 never resamples", low=0, high=1)


def run_smc(work: Search, options: ParticleOptions, move: ProposeFn, weigh: LogWeightFn) -> Searching[Path]:
    """One particle, drawn by weight. Its distribution tends to the aim as the particles grow in number."""
    paths, paid = [work.root] * options.particles, np.zeros(options.particles)  # what resampling has accounted for
    while True:
        paths = yield from move(paths)
        ratios = np.array((yield from weigh(paths)))
        weights = np.exp(ratios - paid - (ratios - paid).max())
        weights /= weights.sum()
        if all(path.finish for path in paths):
            return paths[work.random.choice(len(paths), p=weights)]
        if 1 / (weights @ weights) < options.resample_below * len(paths):
            points = (work.random.random() + np.arange(len(paths))) / len(paths)  # systematic, for least variance
            chosen = np.minimum(weights.cumsum().searchsorted(points, "right"), len(paths) - 1)
            paths, paid = [paths[index] for index in chosen], ratios[chosen]
            work.stats.count("resamplings")
            work.settle(*paths)
