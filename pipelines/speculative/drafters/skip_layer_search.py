"""CLaSp's dynamic programme: which layers the last token could best have done without."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from outrider.pipelines.speculative.drafter import BorrowedKV
from outrider.platform.core.model import Model
from outrider.platform.core.segments import OutputSpec, Segment

State = NDArray[np.float32]


class _Route(NamedTuple):
    state: State
    skipped: tuple[int, ...]


class SkipLayerSearch:
    def __init__(self, target: Model, layers: int, skips: int) -> None:
        every = set(range(2 * layers))
        self._alone, self._skips = [target.without_sublayers(every - {2 * n, 2 * n + 1}) for n in range(layers)], skips

    def __call__(self, states: Sequence[State], lease: BorrowedKV) -> tuple[int, ...]:
        """`states` are each layer's input and the last one's output, for the last token of the lease's context.

        After each layer it keeps one route for each number of skips: that whose state is nearest the true one.
        """
        routes = [_Route(states[0], ())]
        for layer, true in enumerate(states[1:]):
            through = [_Route(true, ()), *self._through(layer, routes[1:], lease)]
            around = [_Route(state, (*skipped, layer)) for state, skipped in routes[: self._skips]]
            routes = through[:1]
            for count, route in enumerate(around, 1):
                rivals = [*through[count : count + 1], route]
                routes.append(rivals[int(np.argmax([_cosine(rival.state, true) for rival in rivals]))])
        return routes[-1].skipped

    def _through(self, layer: int, routes: list[_Route], lease: BorrowedKV) -> list[_Route]:
        """All in one pass, as siblings that stand in for the token."""
        if not (count := len(routes)):
            return []
        context, output = lease.context[:-1], len(self._alone)
        inputs, sees = torch.from_numpy(np.stack([route.state for route in routes])), np.eye(count, dtype=bool)
        segment = Segment(
            (),
            [len(context)] * count,
            lease.scratch[:count],
            context,
            OutputSpec(aux_hidden_layers=[output]),
            sees,
            inputs,
        )
        states = self._alone[layer].run([segment])[0].aux_hidden_states[output].numpy(force=True)
        return [_Route(state, route.skipped) for state, route in zip(states, routes, strict=True)]


def _cosine(a: State, b: State) -> float:
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1))
