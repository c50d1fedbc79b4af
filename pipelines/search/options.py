"""The options that guided methods share."""

from dataclasses import dataclass
from typing import Literal

from outrider.platform.core.errors import InputError
from outrider.platform.models.reward.scorer import ScorerSettings
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class SearchOptions(Checked):
    speculation: str = option("auto", "The exact method that writes the target's steps")
    explore: float = option(0.8, "The temperature of rival candidates when the request is greedy", low=0.01, high=1000)


@dataclass(frozen=True)
class RewardOptions(SearchOptions, ScorerSettings):
    """For a search that has a scorer."""

    scorers: int = option(1, "Actors in the pool, with placement: ray", low=1, high=256)
    separator: str = option("\n\n", "The text between a reply's steps")
    combine: Literal["last", "min", "prod"] = option("last", "How the steps' rewards make one; prod favours few steps")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.separator:
            raise InputError("separator cannot be empty.", key=("separator",))


def candidates_option(default: int, help: str = "Candidates") -> int:
    return option(default, help, low=1, high=1024, search=(2, 16))


def step_tokens_option(default: int = 256) -> int:
    return option(default, "The most tokens in a step, for a reply that has no separator", low=1, high=1 << 20)
