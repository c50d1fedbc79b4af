"""DySpec: the tree grows a token at a time, always in the place that the target is likeliest to get to.

A place is a node's next child. The target gets there if it accepts the node and none of its earlier children.
"""

import heapq
from dataclasses import dataclass
from functools import partial
from itertools import count

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    DRAFT_MODEL_OR_HEAD,
    Requirements,
)
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.draft_sampling import (
    TreeRule,
    chosen_rule,
    drafter_for,
    rule_option,
)
from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth
from outrider.pipelines.speculative.tree import Node
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    nodes: int = option(7, "Tokens in the tree; the paper has 64", low=1, high=256, search=(2, 24))
    min_reach: float = option(
        0.05, "Leave a place empty if it is less likely than this", low=0, high=1, search=(0, 0.4)
    )
    rule: TreeRule = rule_option()


def greedy_tree(options: Options, root: Node, history: History) -> Growth:
    nodes, ties = list[Node](), count(1)
    places = [(-1.0, 0, root, 0)]  # each a parent and a rank among its children, the likeliest first
    while places and len(nodes) < min(options.nodes, history.max_nodes):
        negated, _, parent, rank = heapq.heappop(places)
        if -negated < options.min_reach:
            break
        if not rank:
            yield [parent]
        if rank < len(parent.children):
            nodes.append(child := list(parent.children.values())[rank])
            if child.depth < history.max_depth:
                heapq.heappush(places, (-child.value, next(ties), child, 0))
            heapq.heappush(places, (negated + child.value, next(ties), parent, rank + 1))
    return nodes


register(
    SpeculativeMethod(
        name="dyspec",
        summary="A small model grows a tree greedily, by its own estimate of where the target will get to.",
        paper="Xiong et al., DySpec: Faster Speculative Decoding with Dynamic Token Tree Structure",
        deviations="Only the greedy algorithm is built, which takes a draft step for each inner node, and not the one "
        "that goes by layers. `rule=rejection` is the paper's.",
        options=Options,
        drafter=lambda options, resources: drafter_for(
            options.rule, resources, partial(greedy_tree, options), options.nodes
        ),
        rule=chosen_rule,
        requires=Requirements(DRAFT_MODEL_OR_HEAD),
    )
)
