"""A shape for outrider: how the draft model's tree grows. The reply stays that of plain decoding."""

from dataclasses import dataclass

from outrider.parts import Checked, Growth, History, Node, option, shape


@dataclass(frozen=True)
class Options(Checked):
    depth: int = option(4, "The most levels", low=1, high=32, search=(2, 8))
    width: int = option(2, "Nodes in a level", low=1, high=16, search=(1, 4))


@shape("my-shape", Options, choices=4)
def grow(options: Options, root: Node, history: History) -> Growth:
    """A beam: each level keeps the likeliest children of the level before."""
    level, kept = [root], list[Node]()
    while level and level[0].depth < min(options.depth, history.max_depth):
        yield level  # the draft model gives each of these its children
        children = [child for node in level for child in node.children.values()]
        level = sorted(children, key=lambda node: -node.value)[: options.width]
        kept += level
    return kept[: history.max_nodes]  # parents first
