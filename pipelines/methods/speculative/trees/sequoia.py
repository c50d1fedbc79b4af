"""Sequoia: a fixed tree, found by dynamic programming from how often a node's child of each rank is accepted.

The tree's size and depth are those that give the most tokens a second, by the measured cost of each model's forward
passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from weakref import WeakKeyDictionary

from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.acceptance.rule import rule_option
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.tenants import PerTenant
from outrider.pipelines.speculative.tree import Node
from outrider.pipelines.speculative.trees.static import TreePlan, grow_planned_tree
from outrider.platform.settings.schema import Checked, option

PRIOR = (0.7, 0.1, 0.04, 0.02, 0.012, 0.008)  # the assumed hit rate of each rank
_PRIOR_WEIGHT = 16
_MAX_PLANNED_NODES = 32  # the most nodes of a tree whose cost is considered
_FIRST_INTERVAL, _LAST_INTERVAL = 32, 4096  # tokens between two plans. The interval doubles from the first to the last


@dataclass(frozen=True)
class Options(Checked):
    """The options of `sequoia`."""

    nodes: int | None = option(
        None, "The tokens in the draft tree. By default the measured costs set it", low=1, high=128, search=(2, 24)
    )
    max_depth: int = option(6, "The greatest depth of the draft tree", low=1, high=16, search=(2, 8))
    rule: str = rule_option()


def planner(rates: Sequence[float]) -> Callable[[int, int], tuple[float, TreePlan]]:
    """Returns a function from a node count and a depth to the best plan's expected accepted tokens, and that plan."""

    @cache
    def best(nodes: int, depth: int, rank: int = 0) -> tuple[float, TreePlan]:
        """The best plan for a node's children from this rank on."""
        if not nodes or not depth or rank == len(rates):
            return 0.0, ()
        splits = ((best(below, depth - 1), best(nodes - 1 - below, depth, rank + 1)) for below in range(nodes))
        plans = ((rates[rank] * (1 + gain) + more, (plan, *later)) for (gain, plan), (more, later) in splits)
        return max(plans, key=lambda each: each[0])

    return best


def choose_plan(options: Options, context: DrafterContext, rates: Sequence[float]) -> TreePlan:
    best, target, draft = planner(rates), context.target_cost, context.draft_cost
    if options.nodes:
        return best(options.nodes, options.max_depth)[1]
    assert target and draft

    def speed(nodes: int, depth: int) -> float:
        return (1 + best(nodes, depth)[0]) / (depth * draft(-(-nodes // depth)) + target(1 + nodes))

    sizes = product(range(1, _MAX_PLANNED_NODES + 1), range(1, options.max_depth + 1))
    return best(*max(sizes, key=lambda size: speed(*size)))[1]


class HitRateTracker:
    """Counts how often the committed token was the child of each rank, and plans the tree from those rates."""

    def __init__(self, choose: Callable[[Sequence[float]], TreePlan]) -> None:
        self._choose, self.plan = choose, choose(PRIOR)
        self._hits, self._trials = [_PRIOR_WEIGHT * rate for rate in PRIOR], float(_PRIOR_WEIGHT)
        self._interval = self._due = _FIRST_INTERVAL

    def observe(self, node: Node, tokens: Sequence[int]) -> None:
        """Counts the `tokens` that were committed after the node."""
        for token in tokens:
            if not node.children:
                break
            self._trials, self._due = self._trials + 1, self._due - 1
            if token not in node.children:
                break
            self._hits[list(node.children).index(token)] += 1
            node = node.children[token]
        if self._due <= 0:
            self.plan = self._choose([hits / self._trials for hits in self._hits])
            self._interval = self._due = min(2 * self._interval, _LAST_INTERVAL)


def drafter(options: Options, context: DrafterContext) -> Drafter:
    trackers = PerTenant(partial(HitRateTracker, partial(choose_plan, options, context)), holds_text=False)
    last = WeakKeyDictionary[History, tuple[Node, int]]()  # each request's last root, and its length at that time

    def grow(root: Node, history: History) -> Growth:
        if history in last:
            before, length = last[history]
            trackers[history].observe(before, history.tokens[length:])
        last[history] = root, len(history.tokens)
        return grow_planned_tree(trackers[history].plan, root, history)

    return TreeDrafter(context, grow, len(PRIOR))


register_speculative(
    name="sequoia",
    summary="A draft model fills the fixed tree that is best for its hit rates and for this machine.",
    paper="Chen et al., Sequoia: Scalable, Robust, and Hardware-aware Speculative Decoding",
    deviations="The hit rates are learned during decoding, for each tenant, and not beforehand. A node has at most "
    f"{len(PRIOR)} children, and the tree is sized for a batch of one. The paper's rule is `rule=rejection`.",
    options=Options,
    drafter=drafter,
    drafts_trees=True,
    requires=lambda options: Requirements(DRAFT_MODEL_OR_HEAD, cost_tables=not options.nodes),
)
