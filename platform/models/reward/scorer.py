"""The scorer interface, its settings, and the scorer that calls a Python function.

A scorer is given text, so its tokenizer may differ from the target's.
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
    """A reply to score, which may be unfinished or empty."""

    prompt: str  # with no chat template
    reply: str
    separator: str = "\n\n"  # between the reply's steps
    reference: str | None = None  # another reply to compare this reply with
    cache_namespace: str = "causal"  # as in SamplingParams

    @property
    def steps(self) -> list[str]:
        """The reply's steps, without separators or blank steps. An empty reply has one empty step."""
        return [step for step in self.reply.split(self.separator) if step.strip()] or [""]


@dataclass(frozen=True)
class ScorerOutput:
    """One input's rewards. A model's rewards lie between 0 and 1; a function may return any finite numbers."""

    rewards: list[float]  # one for each step, or a single reward for the whole reply
    tokens: int = 0  # computed for this input, and not found in the prefix cache
    flops: float = 0.0  # estimated


ScorerResults = list[ScorerOutput | OutriderError]


class Scorer(ABC):
    """Gives rewards to replies. A scorer keeps no state for a request, so a call can be repeated on another scorer."""

    @abstractmethod
    def score(self, inputs: Sequence[ScorerInput]) -> ScorerResults:
        """Scores a batch. An input that cannot be scored gets an error in its place, and does not affect the others."""

    def reset(self) -> None:  # noqa: B027 (most scorers have no cache)
        """Empties the scorer's prefix cache."""


RewardFormat = Literal["auto", "qwen-prm", "skywork", "rlhflow", "math-shepherd", "classifier", "judge"]
ClassifierInputFormat = Literal["auto", "reply", "pair", "chat"]


@dataclass(frozen=True)
class ScorerSettings(Checked):
    """The options that say how to read the model that a decoder's `reward` names."""

    reward_format: RewardFormat = option("auto", "The reward model's format; auto detects it from the checkpoint")
    reward_label: str | int | None = option(None, "The classifier's class that counts as good, by name or index", low=0)
    reward_input: ClassifierInputFormat = option("auto", "A classifier's input: reply, pair (prompt and reply) or chat")
    rubric: str | None = option(None, "The question that a judge answers with yes or no")


class FunctionScorer(Scorer):
    """A scorer that calls the user's Python function."""

    def __init__(self, source: FunctionFile) -> None:
        self._file, self._function = source.file, source.load()
        self._name = f"{source.path.name}:{source.attribute}"

    def score(self, inputs: Sequence[ScorerInput]) -> ScorerResults:
        with redirect_stdout(sys.stderr):  # standard output is for results
            return [self._score(each) for each in inputs]

    def _score(self, input: ScorerInput) -> ScorerOutput | OutriderError:
        try:
            value = self._function(input.prompt, input.reply, input.reference)
            value = value.tolist() if hasattr(value, "tolist") else value
            rewards = value if isinstance(value, list | tuple) else [value]
            if rewards and all(isinstance(each, numbers.Real) and math.isfinite(each) for each in rewards):
                return ScorerOutput([float(each) for each in rewards])
        except (Exception, SystemExit) as error:
            return OutriderError(f"The scorer {self._name} failed: {describe_exception(error, self._file)}")
        fix = "Return a finite number, or a list with one for each step."
        return OutriderError(f"The scorer {self._name} returned {reprlib.repr(value)}. {fix}")
