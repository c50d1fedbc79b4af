"""Predictive decoding: samples rollouts of a few lines, and chooses the next line by its rollout's likelihood.

A rollout is reused for as long as the reply follows it.
"""

import math
from dataclasses import dataclass, replace

from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import LineOptions, candidates_option
from outrider.pipelines.search.search import Path, Search, Searching, mean_logprob, softmax
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(LineOptions):
    """The options of `predictive-decoding`."""

    n: int = candidates_option(8, "Rollouts sampled for each line")
    lookahead: int = option(6, "Lines in a rollout", low=1, high=1024, search=(2, 8))
    choice_temperature: float = option(0.05, "Rollout selection temperature", low=1e-6, high=1000, search=(0.01, 0.5))
    recycle: bool = option(True, "Keep the rollouts that agree with the reply so far")


def search(work: Search, options: Options) -> Searching[Path]:
    path, rollouts = work.root, dict[Path, float]()  # each rollout's geometric mean token probability
    while not path.finish:
        index, fresh = len(path.steps), [path] * options.n
        for _ in range(options.lookahead):
            fresh = yield from work.rivals(fresh, options.line)
        rollouts |= {rollout: math.exp(mean_logprob(rollout.steps[index:])) for rollout in fresh}
        weights = softmax(list(rollouts.values()), options.choice_temperature)
        chosen = list(rollouts)[work.random.choice(len(rollouts), p=weights)]
        line, continues = chosen.steps[index], len(chosen.steps) > index + 1
        path = replace(chosen, steps=(*path.steps, line), finish=None if continues else chosen.finish)
        longer = [rollout for rollout in rollouts if options.recycle and len(rollout.steps) > index + 1]
        rollouts = {rollout: rollouts[rollout] for rollout in longer if rollout.steps[index].ids == line.ids}
        work.settle(path)
    return path


register_search(
    search,
    Options,
    name="predictive-decoding",
    summary="Samples each line by the model's confidence in a sampled rollout that begins with that line.",
    paper="Ma et al., Non-myopic Generation of Language Models for Reasoning and Planning",
    deviations="The variant with a reward model is not built.",
    return_token_stats=True,
)
