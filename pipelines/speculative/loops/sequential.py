"""The ordinary schedule: draft, then verify, then commit. With no drafter it is plain decoding."""

from dataclasses import dataclass, replace
from functools import cached_property

from outrider.pipelines.engine.actions import BatchedMethod, Call, LoopCoroutine
from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.engine.sequence import Sequence
from outrider.pipelines.speculative.acceptance.rule import accept_exact_match
from outrider.pipelines.speculative.drafter import Needs
from outrider.pipelines.speculative.loops.drafter_session import DrafterSession
from outrider.pipelines.speculative.loops.target_passes import make_commit, verify
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.sampling.params import GREEDY_BELOW


@dataclass(frozen=True)
class AutoregressiveLoop:
    """A base for schedules whose phases serve the whole target."""

    cast: LoopContext

    def without_speculation(self, sequence: Sequence) -> LoopCoroutine[None]:
        cast = replace(self.cast, rule=accept_exact_match, logits=False, hidden=False, lossy=False)
        return SequentialLoop(replace(cast, drafter=None, successors=0, needs=Needs()))(sequence)


@dataclass(frozen=True)
class SequentialLoop(AutoregressiveLoop):
    drafter_prepares: bool = False  # whether the drafter is set to work on its next draft during each verification

    @cached_property
    def phases(self) -> list[list[BatchedMethod]]:
        return [self.cast.drafter_phase("propose"), [*self.cast.drafter_phase("prepare", "read"), self.cast.target]]

    def __call__(self, sequence: Sequence) -> LoopCoroutine[None]:
        cast, needs, logits = self.cast, self.cast.needs, self._wants_logits(sequence)
        rule = accept_exact_match if cast.logits and not logits else cast.rule
        with DrafterSession(sequence, cast) as feed:
            yield from feed.prefill()
            while True:
                tree = (yield from feed.draft()) if cast.drafter else Tree()
                if self.drafter_prepares:
                    yield Call(cast.drafter_methods["prepare"], sequence.request.id, awaited=False)
                segment, readout = yield from verify(
                    sequence, cast.target, tree, cast.successors, logits, needs.anchors, needs.attention, cast.hidden
                )
                tree = replace(tree, counts={})  # the drafter's have been taken, and the rule adds its own
                rows, token = rule(tree, readout, segment.output_spec.sampling)
                for name, amount in tree.counts.items():
                    sequence.stats.count(name, amount)
                sequence.cache.keep(segment.slots[rows])
                feed.observe(tree, readout, rows)
                done = make_commit(sequence, readout, rows, [*(tree.tokens[row - 1] for row in rows[1:]), token])
                copied = [index for index, row in enumerate(rows[1:]) if row in tree.copied_rows]
                yield replace(done, copied=copied) if copied else done

    def _wants_logits(self, sequence: Sequence) -> bool:
        """At temperature 0 all lossless rules are `accept_exact_match`. A lossy one's tokens need log-probabilities too."""
        cast, params = self.cast, sequence.request.params
        if cast.lossy:
            return cast.logits or params.logprobs is not None
        return cast.logits and params.temperature >= GREEDY_BELOW
