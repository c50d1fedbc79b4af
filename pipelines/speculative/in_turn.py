"""The ordinary schedule: draft, then verify, then commit. With no drafter it is plain decoding."""

import time
from dataclasses import dataclass

from outrider.pipelines.actions import Role, Steps, ask
from outrider.pipelines.passes import commit, prefill, verify
from outrider.pipelines.sequence import Sequence
from outrider.pipelines.speculative.drafter import Sync
from outrider.pipelines.speculative.rules import Rule
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.segments import Readout


@dataclass(frozen=True)
class InTurn:
    target: Role
    drafter: Role | None
    rule: Rule
    chunk: int
    successors: int  # how many of the target's best tokens at each row the drafter wants to see

    def __call__(self, sequence: Sequence) -> Steps[None]:
        yield from prefill(sequence, self.target, self.chunk)
        feed = _Feed(sequence)
        try:
            while True:
                tree = (yield from feed.draft(self.drafter)) if self.drafter else Tree()
                slots, readout = yield from verify(sequence, self.target, tree, self.successors)
                rows, token = self.rule(tree, readout)
                sequence.cache.keep(slots[rows])
                if self.successors:
                    feed.observe(tree, readout, rows, self.successors)
                yield commit(sequence, readout, rows, [*(tree.tokens[row - 1] for row in rows[1:]), token])
        finally:
            if self.drafter:
                self.drafter.handle.call("release", feed.sync(), sequence.finish_reason is not None)


class _Feed:
    """Tells the drafter only what it has not heard yet."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._heard = 0
        self._features: list[tuple[int, list[int]]] = []

    def draft(self, drafter: Role) -> Steps[Tree]:
        start = time.perf_counter()
        tree = yield from ask(drafter, self.sync())
        self._heard, self._features = len(self._sequence.tokens), []
        self._sequence.stats.draft_s += time.perf_counter() - start
        return tree

    def observe(self, tree: Tree, readout: Readout, accepted: list[int], count: int) -> None:
        tokens = [self._sequence.tokens[-1], *tree.tokens]
        rows = [*(row for row in range(len(tokens)) if row not in accepted), *accepted]
        self._features = [(tokens[row], list(readout.alternatives[row])[:count]) for row in rows]

    def sync(self) -> Sync:
        sequence = self._sequence
        max_nodes = max(0, sequence.spare_slots - 1) if sequence.remaining > 1 else 0
        return Sync(
            sequence=sequence.request.id,
            keep_length=self._heard,
            new_tokens=sequence.tokens[self._heard :],
            sampler=None if self._heard else sequence.sampler,
            max_depth=min(sequence.remaining - 1, max_nodes),
            max_nodes=max_nodes,
            features=self._features,
        )
