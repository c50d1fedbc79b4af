"""What every scorer takes and gives. It is given text, so its tokenizer is its own business.

How to read the model or function that a decoder's `reward` names.

A Python function as a scorer.
"""

import math
import numbers
import reprlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Literal

from outrider.platform.core.errors import OutriderError
from outrider.platform.scoring.user_functions import FunctionFile, describe_exception
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class ScorerInput:
    """A reply, or the start of one. It may be empty."""

    prompt: str  # with no chat template
    reply: str
    separator: str = "\n\n"  # between its steps
    reference: str | None = None  # another reply, to judge it by
    cache_namespace: str = "causal"  # as in SamplingParams

    @property
    def steps(self) -> list[str]:
        """Without the separators or blank steps, but never none."""
        return [step for step in self.reply.split(self.separator) if step.strip()] or [""]


@dataclass(frozen=True)
class ScorerOutput:
    """A model's rewards lie between 0 and 1. A function's may be any finite numbers."""

    rewards: list[float]  # one for each step, or from a scorer that does not judge steps, one for the whole
    tokens: int = 0  # that were computed for it, and not found in a cache
    flops: float = 0.0  # estimated


ScorerResults = list[ScorerOutput | OutriderError]


class Scorer(ABC):
    @abstractmethod
    def score(self, attempts: Sequence[ScorerInput]) -> ScorerResults:
        """As one batch. An attempt that cannot be scored has its error in its place, and the others are unharmed.

        It keeps nothing for a request. What it has read is found again as a cached prefix, so a call can be repeated.
        """

    def reset(self) -> None:  # noqa: B027 (most have no cache)
        """Empties its cache."""


RewardFormat = Literal["auto", "qwen-prm", "skywork", "rlhflow", "math-shepherd", "classifier", "judge"]
ClassifierInputFormat = Literal["auto", "reply", "pair", "chat"]


@dataclass(frozen=True)
class ScorerSettings(Checked):
    reward_format: RewardFormat = option("auto", "How the reward model is read")
    reward_label: str | int | None = option(None, "The classifier's good class, by name or index", low=0)
    reward_input: ClassifierInputFormat = option(
        "auto", "What a classifier is shown: the reply, it and the prompt as a pair, or a chat"
    )
    rubric: str | None = option(None, "The question that a judge answers with yes or no")


class FunctionScorer(Scorer):
    def __init__(self, source: FunctionFile) -> None:
        self._file, self._function = source.file, source.load()
        self._name = f"{source.path.name}:{source.attribute}"

    def score(self, attempts: Sequence[ScorerInput]) -> ScorerResults:
        with redirect_stdout(sys.stderr):  # standard output is for results
            return [self._score(attempt) for attempt in attempts]

    def _score(self, attempt: ScorerInput) -> ScorerOutput | OutriderError:
        try:
            value = self._function(attempt.prompt, attempt.reply, attempt.reference)
            value = value.tolist() if hasattr(value, "tolist") else value
            rewards = value if isinstance(value, list | tuple) else [value]
            if rewards and all(isinstance(each, numbers.Real) and math.isfinite(each) for each in rewards):
                return ScorerOutput([float(each) for each in rewards])
        except (Exception, SystemExit) as error:
            return OutriderError(f"The scorer {self._name} failed: {describe_exception(error, self._file)}")
        return OutriderError(
            f"The scorer {self._name} returned {reprlib.repr(value)}. "
            "Return a finite number, or a list with one for each step."
        )
