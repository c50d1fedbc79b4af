"""Trees whose form is fixed before any token is drafted."""

from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth
from outrider.pipelines.speculative.tree import Node

TreePlan = tuple["TreePlan", ...]  # of a node: the plans of its first few children


def grow_planned_tree(plan: TreePlan, root: Node, history: History) -> Growth:
    """Fills the plan level by level, as far as there is room."""
    level, nodes = {root: plan}, list[Node]()
    for _ in range(history.max_depth):
        frontier = [node for node, own in level.items() if own]
        if not frontier or len(nodes) == history.max_nodes:
            break
        yield frontier
        children = [pair for node in frontier for pair in zip(node.children.values(), level[node], strict=False)]
        level = dict(children[: history.max_nodes - len(nodes)])
        nodes += level
    return nodes
