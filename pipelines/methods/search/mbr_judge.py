"""Minimum Bayes risk with a judge: the reply that scores best on average, with each of the others as the reference.

With a scorer that ignores the reference, this method is a costly best-of-n.
"""

from dataclasses import dataclass

from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import RewardOptions
from outrider.pipelines.search.search import Path, Search, Searching, wait
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(RewardOptions):
    """The options of `mbr-judge`."""

    n: int = option(8, "The number of candidates; n(n - 1) pairs are scored", low=1, high=128, search=(3, 12))


def search(work: Search, options: Options) -> Searching[Path]:
    replies = yield from work.rivals([work.root] * options.n)
    scores = {reply: [work.start_score(reply, other) for other in replies if other is not reply] for reply in replies}
    totals = dict[Path, float]()
    for reply, pending in scores.items():
        totals[reply] = sum((yield from wait(pending)))
    return max(replies, key=totals.__getitem__)


register_search(
    search,
    Options,
    name="mbr-judge",
    summary="Samples n replies, and keeps the one that scores best with the others as references.",
    paper="Wu et al., Better Instruction-Following Through Minimum Bayes Risk",
    deviations="There is no self-training on the winners.",
)
