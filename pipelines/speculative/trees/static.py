"""A tree policy whose shape is fixed before any token is drafted."""

from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth
from outrider.pipelines.speculative.tree import Node

TreePlan = tuple["TreePlan", ...]  # a node's plan is the plans of its children, in rank order


def grow_planned_tree(plan: TreePlan, root: Node, history: History) -> Growth:
    """Fills the plan level by level, up to the request's limits."""
    level, nodes = {root: plan}, list[Node]()
    for _ in range(history.max_depth):
        frontier = [node for node, subplan in level.items() if subplan]
        if not frontier or len(nodes) == history.max_nodes:
            break
        yield frontier
        children = [pair for node in frontier for pair in zip(node.children.values(), level[node], strict=False)]
        level = dict(children[: history.max_nodes - len(nodes)])
        nodes += level
    return nodes
