"""The best-first tree policy: grow level by level, and keep the nodes with the highest path probability."""

import math

from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth
from outrider.pipelines.speculative.tree import Node, best_nodes


def grow_best_first(
    root: Node,
    history: History,
    *,
    nodes: int,
    max_depth: float = math.inf,
    top_k: int | None = None,
    min_value: float = 0.0,
    min_gain: float = -math.inf,
) -> Growth:
    """Expands up to `top_k` nodes of each level: those among the best `nodes` whose value is at least `min_value`.

    Growth stops at a level that adds no more than `min_gain` to the expected number of accepted tokens.
    """
    frontier, kept, expected = [root], list[Node](), 0.0
    while frontier and (depth := frontier[0].depth + 1) <= min(max_depth, history.max_depth):
        yield frontier
        children = [child for node in frontier for child in node.children.values()]
        kept = best_nodes([*kept, *children], min(nodes, history.max_nodes))
        frontier = [node for node in kept if node.depth == depth and node.value >= min_value][:top_k]
        before, expected = expected, sum(node.value for node in kept)
        if expected - before <= min_gain:
            break
    return kept
