"""Sequential Monte Carlo over replies. A method supplies the proposal and the importance weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from outrider.pipelines.search.options import SearchOptions, candidates_option
from outrider.pipelines.search.search import Path, Search, Searching, softmax
from outrider.platform.settings.schema import option

ProposeFn = Callable[[list[Path]], Searching[list[Path]]]
LogWeightFn = Callable[[list[Path]], Searching[list[float]]]  # each path's log importance weight


@dataclass(frozen=True)
class ParticleOptions(SearchOptions):
    """The options of a search by sequential Monte Carlo."""

    particles: int = candidates_option(16, "The number of particles, which are replies generated in parallel")
    block: int = option(32, "Tokens generated between checks for resampling", low=1, high=1 << 20, search=(8, 64))
    resample_below: float = option(
        0.5, "Resample if the effective sample size is below this fraction of the particles; 0 never", low=0, high=1
    )


def run_smc(work: Search, options: ParticleOptions, propose: ProposeFn, log_weights: LogWeightFn) -> Searching[Path]:
    """Samples one particle by weight. With more particles, the result tends to the method's desired distribution."""
    paths, baseline = [work.root] * options.particles, np.zeros(options.particles)  # log-weights at the last resampling
    while True:
        paths = yield from propose(paths)
        ratios = np.array((yield from log_weights(paths)))
        weights = softmax(ratios - baseline)
        if all(path.finish for path in paths):
            return paths[work.random.choice(len(paths), p=weights)]
        if 1 / (weights @ weights) < options.resample_below * len(paths):
            points = (work.random.random() + np.arange(len(paths))) / len(paths)  # systematic, for least variance
            chosen = np.minimum(weights.cumsum().searchsorted(points, "right"), len(paths) - 1)
            paths, baseline = [paths[index] for index in chosen], ratios[chosen]
            work.stats.count("resamplings")
            work.settle(*paths)
