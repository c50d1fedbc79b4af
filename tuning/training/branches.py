"""A model that reads a training text, and then other tokens in place of some of the reply's."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from outrider.platform.config import DecoderConfig
from outrider.platform.loading import load_model, plan_model
from outrider.platform.model import Model
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.segments import Draw, Readout, Segment, Want
from outrider.tuning.training.example import Text


class Branch(NamedTuple):
    place: int  # in the reply, of the first token that it replaces
    tokens: Sequence[int]
    want: Want


class BranchReader:
    def __init__(self, config: DecoderConfig, role: Literal["target", "draft"]) -> None:
        self._config, self._role = config, role
        self.checkpoint = Checkpoint(config.model_source if role == "target" else config.draft_source)

    @cached_property
    def _model(self) -> Model:
        """Held as it will be when it decodes, since quantisation changes its states and its guesses."""
        return load_model(self.checkpoint, plan_model(self.checkpoint, self._config, self._role))

    def read(self, text: Text, draws: Sequence[Draw], vocabulary: int | None = None) -> list[tuple[int, float]]:
        """The draw in place of each token of the reply, and its log-probability, as far as the model can read."""
        chunk, drawn = self._config.prefill_chunk, list[tuple[int, float]]()
        slots = np.arange(min(len(text.tokens), self._model.window, self._model.capacity // 2) - 1, dtype=np.int32)
        for start in range(0, len(slots), chunk):
            stop = min(start + chunk, len(slots))
            rows = range(max(0, text.prompt_length - 1 - start), stop - start)
            want = Want(rows, draws[len(drawn) : len(drawn) + len(rows)], alternatives=1, vocabulary=vocabulary)
            tokens = self._known(text.tokens[start:stop])
            [readout] = self._model.run([Segment(tokens, range(start, stop), slots[start:stop], slots[:start], want)])
            drawn += zip((token for (token,) in readout.tokens), readout.logprobs, strict=True)
        return drawn

    def branch(self, text: Text, branches: Sequence[Branch]) -> list[Readout]:
        """Of the text that was read last. They are written to the upper half of the cache, which that left free."""
        half, readouts = self._model.capacity // 2, list[Readout]()
        width = max((len(branch.tokens) for branch in branches), default=1)
        together = max(1, min(self._config.prefill_chunk, half) // width)
        for first in range(0, len(branches), together):
            segments = []
            for index, (place, tokens, want) in enumerate(branches[first : first + together]):
                at, slots = text.prompt_length + place, half + index * width + np.arange(len(tokens), dtype=np.int32)
                positions = range(at, at + len(tokens))
                segments.append(Segment(self._known(tokens), positions, slots, np.arange(at, dtype=np.int32), want))
            readouts += self._model.run(segments)
        return readouts

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [token if token < self._model.vocabulary else 0 for token in tokens]
