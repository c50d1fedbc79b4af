"""Shared by the searches that rate a line of text by the model's own confidence in what follows the line."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outrider.pipelines.engine.request import Pause
from outrider.pipelines.search.options import SearchOptions, step_tokens_option
from outrider.pipelines.search.path import SearchStep


@dataclass(frozen=True)
class LineOptions(SearchOptions):
    """The options of a search whose steps are lines."""

    step_tokens: int = step_tokens_option(64)

    @property
    def line(self) -> Pause:
        return Pause(("\n",), self.step_tokens)


def mean_logprob(steps: Sequence[SearchStep]) -> float:
    """The mean log-probability of the steps' tokens."""
    return sum(step.logprob for step in steps) / sum(map(len, steps))


def softmax(values: ArrayLike, temperature: float = 1.0) -> NDArray[np.float64]:
    scaled = np.asarray(values, np.float64) / temperature
    weights: NDArray[np.float64] = np.exp(scaled - scaled.max())
    return weights / weights.sum()
