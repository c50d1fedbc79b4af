"""Cascade reward sampling: rejection sampling of segments, each of which ends before a token of high entropy.

The reward threshold starts between the prompt's own reward and the goal, and rises to the goal with the reply's length.
If `max_tries` tries fail, the best is kept.
"""

import math
from dataclasses import dataclass

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import RewardOptions, step_tokens_option
from outrider.pipelines.search.search import Path, Search, Searching
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(RewardOptions):
    """The options of `cards`."""

    goal: float = option(0.95, "The reward that a reply of max_tokens should reach", search=(0.6, 1.0))
    alpha: float = option(0.5, "The first threshold: 0 is the prompt's reward, and 1 is the goal", low=0, high=1)
    beta: float = option(0.05, "A reward this far below the threshold passes with probability 1/e; 0 never", low=0)
    entropy: float = option(3.0, "A segment ends before a token of this entropy, in nats", low=0, search=(1.0, 4.0))
    max_tries: int = option(16, "The most tries for one segment", low=1, high=4096, search=(4, 32))
    together: int = option(2, "Tries that are generated in parallel", low=1, high=256)
    step_tokens: int = step_tokens_option(32)


def search(work: Search, options: Options) -> Searching[Path]:
    [prompt_reward] = yield from work.score([path := work.root])
    start = (1 - options.alpha) * prompt_reward + options.alpha * options.goal
    while not path.finish:
        path = yield from _segment(work, options, path, start)
        work.settle(path)
    return path


def _segment(work: Search, options: Options, path: Path, start: float) -> Searching[Path]:
    segment, tried = Pause(max_tokens=options.step_tokens, entropy=options.entropy), dict[Path, float]()
    while count := min(options.together, options.max_tries - len(tried)):
        tries = yield from work.extend([path] * count, segment, **work.candidate_sampling)
        for each, reward in zip(tries, (yield from work.score(tries)), strict=True):
            threshold = start + (options.goal - start) * each.length / work.params.max_tokens
            if reward >= threshold + options.beta * math.log(1 - work.random.random()):
                return each
            tried[each] = reward
    return max(tried, key=tried.__getitem__)


register_search(
    search,
    Options,
    name="cards",
    summary="Samples a segment up to the next uncertain token, and resamples it until its reward passes a threshold.",
    paper="Li et al., Cascade Reward Sampling for Efficient Decoding-Time Alignment",
    deviations="Tries are made a few at a time. A segment may be one token, where the authors' code has at least four.",
    return_token_stats=True,
)
