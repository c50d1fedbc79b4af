"""Predictive decoding: samples futures of a few lines, and draws the next line by how likely its future is.

A future is used again for as long as the reply follows it.
"""

import math
from dataclasses import dataclass, replace

from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.lookahead import LineOptions, mean_logprob, softmax
from outrider.pipelines.search.options import candidates_option
from outrider.pipelines.search.path import Path
from outrider.pipelines.search.search import Search, Searching
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(LineOptions):
    n: int = candidates_option(8, "Futures that are sampled for each line")
    lookahead: int = option(6, "Lines in a future", low=1, high=1024, search=(2, 8))
    choice_temperature: float = option(0.05, "Of the draw among futures", low=1e-6, high=1000, search=(0.01, 0.5))
    recycle: bool = option(True, "Keep the futures that agree with the reply so far")


def search(work: Search, options: Options) -> Searching[Path]:
    path, futures = work.root, dict[Path, float]()  # each with the geometric mean of its tokens' probabilities
    while not path.finish:
        place, fresh = len(path.steps), [path] * options.n
        for _ in range(options.lookahead):
            fresh = yield from work.rivals(fresh, options.line)
        futures |= {future: math.exp(mean_logprob(future.steps[place:])) for future in fresh}
        weights = softmax(list(futures.values()), options.choice_temperature)
        chosen = list(futures)[work.random.choice(len(futures), p=weights)]
        line, goes_on = chosen.steps[place], len(chosen.steps) > place + 1
        path = replace(chosen, steps=(*path.steps, line), finish=None if goes_on else chosen.finish)
        futures = {
            future: value
            for future, value in futures.items()
            if options.recycle and len(future.steps) > place + 1 and future.steps[place].ids == line.ids
        }
        work.settle(path)
    return path


register_search(
    search,
    Options,
    name="predictive-decoding",
    summary="Draws each line by the model's confidence in a sampled future that begins with it.",
    paper="Ma et al., Non-myopic Generation of Language Models for Reasoning and Planning",
    deviations="The variant with a reward model is not built.",
    return_token_stats=True,
)
