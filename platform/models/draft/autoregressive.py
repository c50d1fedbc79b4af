"""A head that reads a state and the token after it, and makes the next state, which it can then read in turn."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outrider.platform.core.model import Model
from outrider.platform.core.segments import Readout, Segment
from outrider.platform.models.draft.reduced_vocab import WrappedModel

Rows = NDArray[np.float32]


class AutoregressiveHeadModel(WrappedModel):
    """Its row at position t holds the state at t and token t + 1, and guesses token t + 2, in the target's ids."""

    def __init__(
        self, body: Model, anchors: Sequence[int], width: int, vocabulary: int, token_ids: Sequence[int] | None = None
    ) -> None:
        """`anchors` are the target's layers that it reads, and `width` is a state's."""
        super().__init__(body, vocabulary, token_ids)
        self.aux_layers, self.hidden_size = anchors, width

    @abstractmethod
    def fuse(self, taps: Rows) -> Rows:
        """A state for each row, from the inputs of the anchors side by side."""

    @abstractmethod
    def forward(self, segments: Sequence[Segment], states: Rows) -> list[tuple[Readout, Rows]]:
        """One pass, given a state for every row of it. Each readout comes with the next states of its wanted rows."""

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        blank = np.zeros((sum(map(len, segments)), self.hidden_size), np.float32)
        return [readout for readout, _ in self.forward(segments, blank)]
