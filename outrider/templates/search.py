"""A search for outrider. For a scorer, extend RewardOptions, and use `yield from work.score(paths)`."""

from dataclasses import dataclass

from outrider.parts import Path, Pause, Search, Searching, SearchOptions, option, search


@dataclass(frozen=True)
class Options(SearchOptions):
    """The search's options, which users set with --set NAME=VALUE."""

    n: int = option(4, "The number of candidates for each step", low=1, high=64, search=(2, 8))
    step_tokens: int = option(16, "The number of tokens in a step", low=1, high=4096, search=(4, 32))


@search("my-method", Options)
def explore(work: Search, options: Options) -> Searching[Path]:
    """Samples several steps, and continues from the step with the highest mean logprob."""
    path = work.root
    while not path.finish:
        candidates = yield from work.rivals([path] * options.n, Pause(max_tokens=options.step_tokens))
        path = max(candidates, key=lambda each: each.logprob / max(1, each.length))
        work.stats.count("choices")
        work.settle(path)  # commits the path, so that its text can be streamed
    return path
