"""A reply in the making. Paths never change, so a fork is just another path that shares the first steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from outrider.pipelines.engine.outputs import TokenLogprob, TokenStats

GeneratorRole = Literal["target", "draft"]


@dataclass(frozen=True, eq=False)
class SearchStep:
    generator: GeneratorRole
    text: str
    ids: Mapping[GeneratorRole, Sequence[int]]  # in each model's own tokenizer
    token_stats: Sequence[TokenStats] = ()  # for each of the writer's tokens, if the search weighs them
    logprobs: Sequence[TokenLogprob] = ()
    next_entropy: float | None = None  # of the token before which it paused, if it paused for that

    def __len__(self) -> int:
        return len(self.ids[self.generator])

    @cached_property
    def logprob(self) -> float:
        return sum(each.logprob for each in self.token_stats)

    @cached_property
    def sampling_logprob(self) -> float:
        """The log-probability with which it was drawn."""
        return sum(each.processed_logprob for each in self.token_stats)


@dataclass(frozen=True, eq=False)
class Path:
    stream: int  # of the noise that drew its last step
    steps: tuple[SearchStep, ...] = ()
    finish: Literal["stop", "length"] | None = None

    def ids(self, writer: GeneratorRole = "target") -> list[int]:
        return [id for step in self.steps for id in step.ids[writer]]

    @cached_property
    def length(self) -> int:
        """In the target's tokens."""
        return sum(len(step.ids["target"]) for step in self.steps)

    @cached_property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)

    @cached_property
    def logprob(self) -> float:
        return sum(step.logprob for step in self.steps)


def shared_steps(paths: Sequence[Path]) -> tuple[SearchStep, ...]:
    """Those that they all begin with."""
    columns = zip(*(path.steps for path in paths), strict=False)
    count = next((n for n, steps in enumerate(columns) if len(set(steps)) > 1), min(len(p.steps) for p in paths))
    return paths[0].steps[:count]
