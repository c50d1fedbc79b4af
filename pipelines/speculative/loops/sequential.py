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

    context: LoopContext

    def without_speculation(self, sequence: Sequence) -> LoopCoroutine[None]:
        context = replace(self.context, rule=accept_exact_match, logits=False, hidden=False, lossy=False)
        return SequentialLoop(replace(context, drafter=None, successors=0, needs=Needs()))(sequence)


@dataclass(frozen=True)
class SequentialLoop(AutoregressiveLoop):
    drafter_prepares: bool = False  # whether the drafter is set to work on its next draft during each verification

    @cached_property
    def phases(self) -> list[list[BatchedMethod]]:
        return [
            self.context.drafter_phase("propose"),
            [*self.context.drafter_phase("prepare", "read"), self.context.target],
        ]

    def __call__(self, sequence: Sequence) -> LoopCoroutine[None]:
        context, needs, logits = self.context, self.context.needs, self._wants_logits(sequence)
        rule = accept_exact_match if context.logits and not logits else context.rule
        with DrafterSession(sequence, context) as session:
            yield from session.prefill()
            while True:
                tree = (yield from session.draft()) if context.drafter else Tree()
                if self.drafter_prepares:
                    yield Call(context.drafter_methods["prepare"], sequence.request.id, awaited=False)
                segment, readout = yield from verify(
                    sequence,
                    context.target,
                    tree,
                    context.successors,
                    logits,
                    needs.anchors,
                    needs.attention,
                    context.hidden,
                )
                tree = replace(tree, counts={})  # the drafter's have been taken, and the rule adds its own
                rows, token = rule(tree, readout, segment.output_spec.sampling)
                for name, amount in tree.counts.items():
                    sequence.stats.count(name, amount)
                sequence.cache.keep(segment.slots[rows])
                session.observe(tree, readout, rows)
                done = make_commit(sequence, readout, rows, [*(tree.tokens[row - 1] for row in rows[1:]), token])
                copied = [index for index, row in enumerate(rows[1:]) if row in tree.copied_rows]
                yield replace(done, copied=copied) if copied else done

    def _wants_logits(self, sequence: Sequence) -> bool:
        """At temperature 0 all lossless rules are `accept_exact_match`. A lossy one's tokens need log-probabilities too."""
        context, params = self.context, sequence.request.params
        if context.lossy:
            return context.logits or params.logprobs is not None
        return context.logits and params.temperature >= GREEDY_BELOW
