"""A search for outrider. For a scorer, extend RewardOptions, and use `yield from work.score(paths)`."""

from dataclasses import dataclass

from outrider.parts import Path, Pause, Search, Searching, SearchOptions, option, search


@dataclass(frozen=True)
class Options(SearchOptions):
    n: int = option(4, "Candidates for each step", low=1, high=64, search=(2, 8))
    step_tokens: int = option(16, "The tokens in a step", low=1, high=4096, search=(4, 32))


@search("my-search", Options)
def explore(work: Search, options: Options) -> Searching[Path]:
    """Samples several steps, and goes on from the one that the model is surest of."""
    path = work.root
    while not path.finish:
        rivals = yield from work.rivals([path] * options.n, Pause(max_tokens=options.step_tokens))
        path = max(rivals, key=lambda rival: rival.logprob / max(1, rival.length))
        work.stats.count("choices")
        work.settle(path)  # which lets it be streamed
    return path
