"""Token Recycling's drafter and its tree template, which Medusa's and Hydra's default trees use too."""

import heapq
from dataclasses import dataclass

from outrider.pipelines.speculative.drafter import DrafterContext, History, ModelFreeDrafter, Needs, Sync
from outrider.pipelines.speculative.tenants import PerTenant
from outrider.pipelines.speculative.tree import Node, Tree
from outrider.platform.settings.schema import Checked, option

HIT_RATES = (0.5, 0.13, 0.07, 0.045, 0.03, 0.022, 0.017, 0.013)  # the assumed acceptance rate of each rank
# The paper's template, level by level: how many children each node has, down to the last node that has any.
_FAN_OUT = ("8", "84321111", "8321111121001001011", "52111000100100000010011", "3110010000101", "2001")


@dataclass(frozen=True)
class TokenRecyclingOptions(Checked):
    """The size of the tree template."""

    nodes: int = option(5, "Tokens in the tree; 80 gives the paper's template", low=1, high=256, search=(2, 24))
    max_depth: int = option(6, "The most levels in the tree; the paper has 6", low=1, high=64)


def _paper_template() -> set[tuple[int, ...]]:
    levels: list[list[tuple[int, ...]]] = [[()]]
    for counts in _FAN_OUT:
        levels.append([(*path, rank) for path, n in zip(levels[-1], counts, strict=False) for rank in range(int(n))])
    return {path for level in levels for path in level}


def likeliest_rank_paths(options: TokenRecyclingOptions) -> list[tuple[int, ...]]:
    """Returns each node as the ranks along its path. The paper's nodes come before any others, likeliest first."""
    published, paths = _paper_template(), list[tuple[int, ...]]()
    queue: list[tuple[bool, float, tuple[int, ...]]] = [(False, -1.0, ())]
    while queue and len(paths) <= options.nodes:
        _, value, path = heapq.heappop(queue)
        paths.append(path)
        for rank, rate in enumerate(HIT_RATES if len(path) < options.max_depth else ()):
            heapq.heappush(queue, ((*path, rank) not in published, value * rate, (*path, rank)))
    return paths[1:]


class TokenRecyclingDrafter(ModelFreeDrafter):
    """Remembers the target's latest top tokens after each token id, and fills the template from that table."""

    def __init__(self, options: TokenRecyclingOptions, context: DrafterContext) -> None:
        super().__init__()
        self.needs, self._template = Needs(top_logprobs=len(HIT_RATES)), likeliest_rank_paths(options)
        self._successors = PerTenant(dict[int, list[int]])

    def observe(self, history: History, sync: Sync) -> None:
        """Learns from the rejected rows too. The accepted rows are applied last, so they take precedence."""
        successors = self._successors[history]
        for path in sorted(sync.top_logprobs, key=lambda path: list(path) == sync.new_tokens[: len(path)]):
            successors[path[-1] if path else history.tokens[sync.keep_length - 1]] = list(sync.top_logprobs[path])

    def draft_one(self, history: History) -> Tree:
        nodes: dict[tuple[int, ...], Node] = {(): Node(history.tokens[-1])}
        successors = self._successors[history]
        for path in self._template:
            parent, rank = nodes.get(path[:-1]), path[-1]
            if parent and parent.depth < history.max_depth and rank < len(successors.get(parent.token, ())):
                nodes[path] = parent.add(successors[parent.token][rank], HIT_RATES[rank])
        return Tree.from_nodes(list(nodes.values())[1 : 1 + history.max_nodes])
