"""Reward-guided SMC: samples a reply in proportion to its probability times exp(strength * reward).

A prefix's reward is its potential. The probability is the request's, at its temperature and under its filters.
"""

from dataclasses import dataclass

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import RewardOptions, strength_option
from outrider.pipelines.search.search import Path, Search, Searching
from outrider.pipelines.search.smc import ParticleOptions, run_smc


@dataclass(frozen=True)
class Options(ParticleOptions, RewardOptions):
    """The options of `reward-smc`."""

    strength: float = strength_option()


def search(work: Search, options: Options) -> Searching[Path]:
    def log_weights(paths: list[Path]) -> Searching[list[float]]:
        return [options.strength * reward for reward in (yield from work.score(paths))]

    return run_smc(work, options, lambda paths: work.rivals(paths, Pause(max_tokens=options.block)), log_weights)


register_search(
    search,
    Options,
    name="reward-smc",
    summary="Particles that are reweighted by their prefixes' rewards, and resampled block by block.",
    paper="Markovic-Voronov et al., Sampling for Quality: Training-Free Reward-Guided LLM Decoding via "
    "Sequential Monte Carlo",
    deviations="Only the prefix-only variant is built, with no lookahead weights, Metropolis-Hastings moves or "
    "power on the probability.",
)
