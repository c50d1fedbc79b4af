"""A tree policy for outrider, which decides how the draft tree grows. The reply stays that of plain decoding."""

from dataclasses import dataclass

from outrider.parts import Checked, Growth, History, Node, option, shape


@dataclass(frozen=True)
class Options(Checked):
    """The method's options, which users set with --set NAME=VALUE."""

    depth: int = option(4, "The greatest depth of the draft tree", low=1, high=32, search=(2, 8))
    width: int = option(2, "The number of nodes in each level", low=1, high=16, search=(1, 4))


@shape("my-method", Options, choices=4)
def grow(options: Options, root: Node, history: History) -> Growth:
    """Beam search: each level keeps the likeliest children of the level before."""
    level, kept = [root], list[Node]()
    while level and level[0].depth < min(options.depth, history.max_depth):
        yield level  # the draft model gives each of these nodes its children
        children = [child for node in level for child in node.children.values()]
        level = sorted(children, key=lambda node: -node.value)[: options.width]
        kept += level
    return kept[: history.max_nodes]  # parents first
