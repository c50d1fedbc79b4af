"""Paths, the partial replies that a search explores, and the steps that they consist of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from outrider.pipelines.engine.outputs import TokenLogprob, TokenStats

GeneratorRole = Literal["target", "draft"]


@dataclass(frozen=True, eq=False)
class SearchStep:
    """A stretch of a reply that one generator wrote."""

    generator: GeneratorRole
    text: str
    ids: Mapping[GeneratorRole, Sequence[int]]  # in each model's own tokenizer
    token_stats: Sequence[TokenStats] = ()  # for each token, if the method sets `return_token_stats`
    logprobs: Sequence[TokenLogprob] = ()
    next_entropy: float | None = None  # of the next token, if high entropy there ended the step

    def __len__(self) -> int:
        return len(self.ids[self.generator])

    @cached_property
    def logprob(self) -> float:
        return sum(each.logprob for each in self.token_stats)

    @cached_property
    def sampling_logprob(self) -> float:
        """The step's log-probability under the distribution that it was sampled from."""
        return sum(each.processed_logprob for each in self.token_stats)


@dataclass(frozen=True, eq=False)
class Path:
    """A partial or finished reply. A path is immutable, so a fork is another path with the same first steps."""

    stream: int  # the random stream that sampled the last step
    steps: tuple[SearchStep, ...] = ()
    finish: Literal["stop", "length"] | None = None

    def ids(self, generator: GeneratorRole = "target") -> list[int]:
        return [id for step in self.steps for id in step.ids[generator]]

    @cached_property
    def length(self) -> int:
        """The number of tokens, in the target's tokenizer."""
        return sum(len(step.ids["target"]) for step in self.steps)

    @cached_property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)

    @cached_property
    def logprob(self) -> float:
        return sum(step.logprob for step in self.steps)


def shared_steps(paths: Sequence[Path]) -> tuple[SearchStep, ...]:
    """The steps that all the paths begin with."""
    columns = zip(*(path.steps for path in paths), strict=False)
    count = next((n for n, steps in enumerate(columns) if len(set(steps)) > 1), min(len(p.steps) for p in paths))
    return paths[0].steps[:count]
