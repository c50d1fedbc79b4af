"""Multi-candidate speculative decoding: each node has a few different samples, tried in turn against the residual."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from operator import mul

from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.acceptance.rejection import REJECTION_SAMPLING
from outrider.pipelines.speculative.draft_sampling import TOP_K_DEVIATION
from outrider.pipelines.speculative.drafter import DrafterContext
from outrider.pipelines.speculative.drafters.tree_drafter import TreeDrafter
from outrider.pipelines.speculative.trees.static import TreePlan, grow_planned_tree
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import Checked, option

MAX_NODES = 256


@dataclass(frozen=True)
class Options(Checked):
    """The options of `multi-candidate-sd`."""

    candidates: Sequence[int] = option(
        (2, 1, 1, 1),
        "The number of children of a node, for each depth. The authors use [4, 2, 2]",
        search=[[2, 1], [2, 1, 1], [2, 1, 1, 1], [2, 2, 1], [3, 1, 1], [4, 2, 2]],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.candidates, default=0) < 1:
            raise InputError("candidates needs a positive number for each depth, as in [2, 1, 1].", key=("candidates",))
        if any(nodes > MAX_NODES for nodes in accumulate(accumulate(self.candidates, mul))):
            raise InputError(
                f"candidates makes a tree of over {MAX_NODES} tokens. Use smaller numbers.", key=("candidates",)
            )


def drafter(options: Options, context: DrafterContext) -> TreeDrafter:
    leaf: TreePlan = ()
    plan = reduce(lambda subtree, count: (subtree,) * count, reversed(options.candidates), leaf)
    return TreeDrafter(context, partial(grow_planned_tree, plan), max(options.candidates))


register_speculative(
    name="multi-candidate-sd",
    summary="A draft model samples several tokens at each node, and rejection sampling tries them one after another.",
    paper="Yang et al., Multi-Candidate Speculative Decoding",
    deviations=f"Only the variant without replacement is built. {TOP_K_DEVIATION}",
    options=Options,
    drafter=drafter,
    rule=REJECTION_SAMPLING,
    requires=Requirements(DRAFT_MODEL_OR_HEAD),
)
