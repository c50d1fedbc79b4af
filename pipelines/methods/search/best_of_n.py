"""Best of n: generates n whole replies in parallel from one cached prompt, and keeps the highest scored."""

from dataclasses import dataclass

from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import RewardOptions, candidates_option
from outrider.pipelines.search.search import Path, Search, Searching


@dataclass(frozen=True)
class Options(RewardOptions):
    """The options of `best-of-n`."""

    n: int = candidates_option(8)


def search(work: Search, options: Options) -> Searching[Path]:
    replies = yield from work.rivals([work.root] * options.n)
    return (yield from work.best(replies))


register_search(search, Options, name="best-of-n", summary="Samples n whole replies, and keeps the best scored.")
