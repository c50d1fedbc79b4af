"""First finish search: samples replies in parallel, and returns the first to end."""

from dataclasses import dataclass

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import SearchOptions, candidates_option
from outrider.pipelines.search.search import Path, Search, Searching
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(SearchOptions):
    """The options of `first-finish-search`."""

    n: int = candidates_option(4)
    block: int = option(16, "Tokens between checks for a finished reply; affects only the cost", low=1, high=1 << 20)


def search(work: Search, options: Options) -> Searching[Path]:
    paths = [work.root] * options.n
    while not any(path.finish for path in paths):
        paths = yield from work.rivals(paths, Pause(max_tokens=options.block))
    return min(paths, key=lambda path: (path.finish != "stop", path.length))


register_search(
    search,
    Options,
    name="first-finish-search",
    summary="Samples n replies in parallel, and returns the first to end.",
    paper="Agarwal et al., First Finish Search: Efficient Test-Time Scaling in Large Language Models",
    deviations="Replies are compared by tokens, not seconds, so the shortest wins whatever else the engine is doing. "
    "The other replies run to the end of the `block`.",
)
