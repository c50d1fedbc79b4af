"""The drafter goes on drafting while the target checks its last tokens. The two meet once a round.

With nothing unchecked, as at the start and after a rejection, the target's one row judges the first token of the
draft that is being made (pre-verify). Otherwise it checks the rest of the last draft too (post-verify).
"""

from collections.abc import Callable
from collections.abc import Sequence as Layers
from dataclasses import dataclass
from functools import cached_property

from outrider.pipelines.engine.actions import BatchedMethod, LoopCoroutine
from outrider.pipelines.engine.sequence import Sequence
from outrider.pipelines.speculative.acceptance.rule import accept_exact_match
from outrider.pipelines.speculative.drafter import Needs
from outrider.pipelines.speculative.loops.drafter_session import DrafterSession
from outrider.pipelines.speculative.loops.sequential import AutoregressiveLoop
from outrider.pipelines.speculative.loops.target_passes import make_commit, verify
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.core.segments import Readout

# How many tokens of a branch the next pass checks, and so where the drafter next forks. It is given their confidences,
# and the readout, row and token that chose the branch.
BranchCut = Callable[[list[float], Readout, int, int], int]


@dataclass(frozen=True)
class OverlappedLoop(AutoregressiveLoop):
    cut: BranchCut | None = None
    hidden_layers: Layers[int] = ()  # that `cut` reads

    @cached_property
    def phases(self) -> list[list[BatchedMethod]]:
        return [[*self.context.drafter_phase("propose", "read"), self.context.target]]

    def __call__(self, sequence: Sequence) -> LoopCoroutine[None]:
        cast, unchecked = self.context, list[int]()
        needs = cast.needs | Needs(self.hidden_layers)
        with DrafterSession(sequence, cast) as feed:
            yield from feed.prefill()
            while True:
                chain = Tree.chain(unchecked[: max(0, sequence.spare_slots - 1)])
                drafting = yield from feed.request(ahead=chain.tokens)
                segment, readout = yield from verify(sequence, cast.target, chain, needs)
                onward = yield from feed.collect(drafting)
                rows, token = accept_exact_match(chain, readout)
                sequence.cache.keep(segment.slots[rows])
                feed.observe(chain, readout, rows)

                # The last row judges the heads of the branches, which the target was never fed.
                sequence.stats.drafted += onward.parents.count(0)
                branch = onward.branch(token) if len(rows) > len(chain.tokens) else []
                rest = branch[1:]
                if rest and self.cut:
                    rest = rest[: self.cut([onward.confidences[index] for index in rest], readout, rows[-1], token)]
                unchecked = [onward.tokens[index] for index in rest]
                yield make_commit(
                    sequence, readout, rows, [*chain.tokens[: rows[-1]], token], last_drafted=bool(branch)
                )
