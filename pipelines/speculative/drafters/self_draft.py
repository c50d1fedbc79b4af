"""A chain drafted by a cheaper form of the target, which starts from the cache that the target itself wrote."""

from abc import abstractmethod
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from outrider.pipelines.speculative.drafter import BorrowedKV, Drafter, History
from outrider.pipelines.speculative.tree import Node, Tree
from outrider.platform.core.model import Model
from outrider.platform.core.segments import OutputSpec, Segment


class SelfDraftContext(NamedTuple):
    model: Model
    kv: BorrowedKV  # of that model's cache
    min_confidence: float  # the chain ends after a token less sure than this


class SelfDrafter(Drafter):
    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    @abstractmethod
    def round_context(self, history: History) -> SelfDraftContext | None:
        """What this round's chain is drafted with, if it can be."""

    def draft(self, histories: list[History]) -> list[Tree]:
        roots = {history: Node(history.tokens[-1]) for history in histories}
        footings = {h: footing for h in histories if h.max_depth and (footing := self.round_context(h))}
        tips = {history: roots[history] for history in footings}
        while tips := {h: tip for h, tip in tips.items() if self._goes_on(h, tip, footings[h])}:
            batches = defaultdict[Model, list[History]](list)
            for history in tips:
                batches[footings[history].model].append(history)
            for model, batch in batches.items():
                readouts = model.run([_step(history, tips[history], footings[history].kv) for history in batch])
                for history, readout in zip(batch, readouts, strict=True):
                    history.num_forward_tokens += 1
                    tip, token = tips.pop(history), readout.tokens[0][0]
                    if token >= 0:
                        tips[history] = tip.add(token, readout.confidences[0][0])
        return [Tree.from_nodes(root.descendants()) for root in roots.values()]

    def _goes_on(self, history: History, tip: Node, footing: SelfDraftContext) -> bool:
        room = min(self._length, history.max_depth, len(footing.kv.scratch))
        return tip.depth < room and tip.chance >= footing.min_confidence


def _step(history: History, tip: Node, lease: BorrowedKV) -> Segment:
    return Segment(
        tokens=[tip.token],
        positions=[len(history.tokens) - 1 + tip.depth],
        slots=lease.scratch[tip.depth : tip.depth + 1],
        context=np.concatenate((lease.context, lease.scratch[: tip.depth])),
        output_spec=OutputSpec([0], [history.sampler.metadata(history.tokens, tip.path)]),
    )
