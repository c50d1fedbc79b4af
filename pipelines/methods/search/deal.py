"""DeAL: each token is the one of the likeliest few with the best log-probability plus weighted reward.

A token's reward is that of a greedy lookahead from it.
"""

from dataclasses import dataclass

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import RewardOptions, candidates_option
from outrider.pipelines.search.path import Path
from outrider.pipelines.search.search import Search, Searching
from outrider.pipelines.search.token_branching import append_tokens, top_next_tokens
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(RewardOptions):
    n: int = candidates_option(4, "Tokens that are tried at each place")
    lookahead: int = option(16, "Greedy tokens after each, for the scorer", low=0, high=1 << 20, search=(4, 32))
    strength: float = option(8.0, "Nats for each unit of reward", low=0, high=1e6, search=(2.0, 32.0))


def search(work: Search, options: Options) -> Searching[Path]:
    path = work.root
    while not path.finish:
        forks = yield from top_next_tokens(work, [path], options.n)
        paths = futures = yield from append_tokens(work, forks)
        path = paths[0]
        if len(paths) > 1:
            if options.lookahead:
                futures = yield from work.extend(paths, Pause(max_tokens=options.lookahead), temperature=0)
            rewards = yield from work.score(futures)
            merits = [fork.logprob + options.strength * reward for fork, reward in zip(forks, rewards, strict=True)]
            path = paths[merits.index(max(merits))]
        work.settle(path)
    return path


register_search(
    search,
    Options,
    name="deal",
    summary="Chooses each token by its probability and the reward of a greedy lookahead from it.",
    paper="Huang et al., DeAL: Decoding-time Alignment for Large Language Models",
    deviations="One path is kept. An alignment prompt or a mixture of rewards is yours to supply. The defaults are not "
    "the paper's.",
    return_token_stats=True,
)
