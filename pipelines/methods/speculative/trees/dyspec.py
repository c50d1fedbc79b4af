"""DySpec: the tree grows one token at a time, always at the position that verification is likeliest to reach.

A position is a node's next child. Verification reaches it if the node is accepted and none of the node's earlier
children is.
"""

import heapq
from dataclasses import dataclass
from functools import partial
from itertools import count

from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.acceptance.rule import rule_option
from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.tree import Node
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `dyspec`."""

    nodes: int = option(7, "The number of tokens in the draft tree. The paper uses 64", low=1, high=256, search=(2, 24))
    min_reach: float = option(
        0.05, "Leave a position empty if the probability of reaching it is below this", low=0, high=1, search=(0, 0.4)
    )
    rule: str = rule_option()


def grow_greedily(options: Options, root: Node, history: History) -> Growth:
    nodes, ties = list[Node](), count(1)
    positions = [(-1.0, 0, root, 0)]  # a heap of open positions, each a parent and a rank among its children
    while positions and len(nodes) < min(options.nodes, history.max_nodes):
        negated, _, parent, rank = heapq.heappop(positions)
        if -negated < options.min_reach:
            break
        if not rank:
            yield [parent]
        if rank < len(parent.children):
            nodes.append(child := list(parent.children.values())[rank])
            if child.depth < history.max_depth:
                heapq.heappush(positions, (-child.value, next(ties), child, 0))
            heapq.heappush(positions, (negated + child.value, next(ties), parent, rank + 1))
    return nodes


register_speculative(
    name="dyspec",
    summary="A draft model grows a tree greedily, by its own estimate of which nodes verification will reach.",
    paper="Xiong et al., DySpec: Faster Speculative Decoding with Dynamic Token Tree Structure",
    deviations="Only the greedy algorithm is built, which takes a draft step for each inner node. The layer-by-layer "
    "algorithm is not. The paper's rule is `rule=rejection`.",
    options=Options,
    drafter=lambda options, context: TreeDrafter(context, partial(grow_greedily, options), options.nodes),
    drafts_trees=True,
    requires=Requirements(DRAFT_MODEL_OR_HEAD),
)
