"""The declaration of a search method: a coroutine that extends and scores candidate replies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from outrider.pipelines.registry.method import Method, register
from outrider.pipelines.registry.requirements import DraftRequirement, Requirements, Use
from outrider.pipelines.search.options import RewardOptions
from outrider.pipelines.speculative.acceptance.rule import Exactness


@dataclass(frozen=True, kw_only=True, eq=False)
class SearchMethod(Method):
    """A method that searches for a better reply than plain decoding's. An exact method generates its steps."""

    family = "guided"
    launcher = "outrider.pipelines.search.launcher:SearchLauncher"

    search: Callable[[Any, Any], Any]  # the coroutine, which is given a `Search` and the options
    draft_generates: bool = False  # whether the draft model generates steps too
    return_token_stats: bool = False  # whether each step comes with its tokens' logprobs and entropies
    # By default a search needs a scorer if its options extend `RewardOptions`. This leaves that to their values.
    needs_reward: Callable[[Any], bool] | None = None

    def exactness_of(self, options: Any) -> Exactness:
        return "lossy"

    def requirements(self, options: Any) -> Requirements:
        draft = DraftRequirement("required" if self.draft_generates else "optional", generates=self.draft_generates)
        is_scored = self.needs_reward(options) if self.needs_reward else isinstance(options, RewardOptions)
        return Requirements(draft, reward="required" if is_scored else "unused")

    @property
    def reward(self) -> Use:
        return "optional" if self.needs_reward else super().reward


def register_search(search: Callable[..., Any], options: type[Any], **fields: Any) -> None:
    register(SearchMethod(search=search, options=options, **fields))
