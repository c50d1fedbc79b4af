"""OPT-Tree: grow the tree level by level, and keep the nodes with the highest path probability."""

from dataclasses import dataclass
from functools import partial

from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafters.tree_drafter import TreeDrafter
from outrider.pipelines.speculative.trees.best_first import grow_best_first
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `opt-tree`."""

    nodes: int = option(5, "The number of tokens in the draft tree", low=1, high=256, search=(2, 24))
    min_gain: float = option(0.2, "Stop when a level adds at most this many expected tokens", low=0, search=(0, 0.8))
    max_depth: int = option(10, "The greatest depth of the draft tree", low=1, high=256)


register_speculative(
    name="opt-tree",
    summary="A draft model drafts the tree with the most expected accepted tokens for its size.",
    paper="Wang et al., OPT-Tree: Speculative Decoding with Adaptive Draft Tree Structure",
    deviations="Only nodes that are still among the best are expanded, which gives the same tree. Above temperature "
    "0, the probabilities are those of the scores after noise. The authors' settings are `nodes=50 min_gain=0.7`.",
    options=Options,
    drafter=lambda options, context: TreeDrafter(context, partial(grow_best_first, **vars(options)), options.nodes),
    requires=Requirements(DRAFT_MODEL_OR_HEAD),
)
