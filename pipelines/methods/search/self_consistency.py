"""Self-consistency: samples whole replies, and returns a reply whose final answer gets the most votes."""

from dataclasses import dataclass
from typing import Literal

from outrider.pipelines.registry.search import register_search
from outrider.pipelines.search.options import RewardOptions, candidates_option
from outrider.pipelines.search.search import Path, Search, Searching
from outrider.platform.core.errors import InputError
from outrider.platform.scoring.answers import group_by_answer
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(RewardOptions):
    """The options of `self-consistency`."""

    n: int = candidates_option(8)
    votes: Literal["equal", "reward"] = option("equal", "Whether votes count equally or by the reply's reward")


def search(work: Search, options: Options) -> Searching[Path]:
    replies = yield from work.rivals([work.root] * options.n)
    weights = (yield from work.score(replies)) if options.votes == "reward" else [1.0] * len(replies)
    if min(weights) < 0:  # each vote for an answer would count against it
        raise InputError(f"Votes need rewards of at least 0, and got {min(weights):g}. Rescale the reward.")
    groups = group_by_answer([reply.text for reply in replies])
    winners = max(groups, key=lambda group: sum(weights[index] for index in group))  # a tie goes to the earliest
    return replies[max(winners, key=weights.__getitem__)]


register_search(
    search,
    Options,
    name="self-consistency",
    summary="Samples n whole replies, and votes on their final answers, equally or by reward.",
    paper="Wang et al., Self-Consistency Improves Chain of Thought Reasoning in Language Models",
    deviations="Votes may be weighted by reward.",
    needs_reward=lambda options: options.votes == "reward",
)
