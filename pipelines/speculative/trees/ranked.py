"""Medusa's tree policy: a fixed tree, in which each node is named by the ranks of the tokens on its path."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.retrieval.token_recycling import TokenRecyclingOptions, likeliest_rank_paths
from outrider.pipelines.speculative.tree import Node
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import Checked, option

if TYPE_CHECKING:
    from outrider.platform.models.draft.multi_head import MultiHeadModel

RankPath = tuple[int, ...]
_MAX_NODES = 256


@dataclass(frozen=True)
class RankedTreeOptions(Checked):
    """The options of a method that fills a fixed tree from a set of heads."""

    nodes: int = option(5, "The tokens in the draft tree. The paper uses 63", low=1, high=_MAX_NODES, search=(2, 24))
    tree: list[list[int]] | None = option(
        None, "An explicit tree, in place of `nodes`. Each node is the list of ranks on its path, as in [[0], [0, 0]]"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tree is not None and not 0 < len(self.tree) <= _MAX_NODES:
            raise InputError(f"tree must have from 1 to {_MAX_NODES} nodes, not {len(self.tree)}.", key=("tree",))
        for path in self.tree or ():
            if not path or not 0 <= path[-1] < _MAX_NODES or path[:-1] not in [[], *(self.tree or ())]:
                raise InputError(
                    f"tree has the invalid path {path}. Its parent must be listed too, and its last rank must be "
                    f"from 0 to {_MAX_NODES - 1}.",
                    key=("tree",),
                )


def grow_ranked_tree(template: list[RankPath], root: Node, history: History) -> Growth:
    """Fills the template, which lists parents before their children."""
    nodes: dict[RankPath, Node] = {(): root}
    for depth in range(1, history.max_depth + 1):
        if not (level := [path for path in template if len(path) == depth and path[:-1] in nodes]):
            break
        yield list(dict.fromkeys(nodes[path[:-1]] for path in level))
        for path in level:
            if path[-1] < len(children := list(nodes[path[:-1]].children.values())):
                nodes[path] = children[path[-1]]
    return [nodes[path] for path in template if path in nodes][: history.max_nodes]


def make_ranked_tree_drafter(options: RankedTreeOptions, context: DrafterContext) -> Drafter:
    if options.tree:
        template = sorted(dict.fromkeys(map(tuple, options.tree)), key=len)
    else:
        depth = min(cast("MultiHeadModel", context.draft_model).num_heads, 64)
        template = likeliest_rank_paths(TokenRecyclingOptions(nodes=options.nodes, max_depth=depth))
    return TreeDrafter(context, partial(grow_ranked_tree, template), 1 + max(path[-1] for path in template))
