"""Graft: the draft tree is pruned where the drafter's confidence falls, and retrieved tokens fill the freed budget.

The retrieved tokens start at the root, and come from Token Recycling's table of the successors that the target last
predicted.
"""

import math
from dataclasses import dataclass, replace

from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import borrow_drafter, register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext, History, Sync
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.tree import Node, best_nodes
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `graft`."""

    nodes: int = option(7, "The number of tokens in the draft tree. The paper uses 60", low=1, high=256, search=(4, 24))
    width: int = option(2, "The beam width, and how many children each node gets", low=1, high=32, search=(1, 4))
    max_depth: int = option(5, "The greatest depth of the draft tree", low=1, high=64, search=(3, 8))
    threshold: float = option(0.3, "Prune once no path reaches this probability", low=0, high=1, search=(0.05, 0.7))


class GraftDrafter(TreeDrafter):
    """Grows a beam with the draft model, prunes it, and fills it up from a Token Recycling table."""

    def __init__(self, options: Options, context: DrafterContext) -> None:
        super().__init__(context, self._prune_then_graft, options.width)
        self._retriever = borrow_drafter("token-recycling", context, nodes=options.nodes, max_depth=options.max_depth)
        self.needs, self._options = replace(self.needs, top_logprobs=self._retriever.needs.top_logprobs), options

    def observe(self, history: History, sync: Sync) -> None:
        super().observe(history, sync)
        self._retriever.observe(history, sync)

    def _prune_then_graft(self, root: Node, history: History) -> Growth:
        options, level = self._options, [root]
        budget = share = min(options.nodes, history.max_nodes)
        for depth in range(1, min(options.max_depth, history.max_depth) + 1):
            yield level
            level = best_nodes([child for node in level for child in node.children.values()], options.width)
            if not level or level[0].value < options.threshold:
                share = math.ceil(budget * depth / options.max_depth)
                break
        kept = dict.fromkeys(best_nodes(root.descendants(), share))
        drafted = len(kept)
        for path in self._retriever.draft([history])[0].paths()[1:]:  # likeliest first, and so after their parents
            if len(kept) < budget:
                kept[root.add_path(path)[-1]] = None
        history.counts["grafted"] += len(kept) - drafted
        return list(kept)


register_speculative(
    name="graft",
    summary="A draft model drafts a tree, and retrieved tokens replace the branches of low confidence.",
    paper="Shen et al., Draft Less, Retrieve More: Hybrid Tree Construction for Speculative Decoding",
    deviations="The tree can be pruned at every level, with the same threshold, and the draft model keeps a part of "
    "the budget in proportion to the depth that it reached. The paper calibrates a few pruning points, and warms up "
    "its table.",
    options=Options,
    drafter=GraftDrafter,
    requires=Requirements(DRAFT_MODEL_OR_HEAD, replay="none"),
)
