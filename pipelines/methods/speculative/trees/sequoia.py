"""Sequoia: a fixed tree, found by dynamic programming from how often a node's first, second or later child is right.

Its size and depth are those that give the most tokens a second, by the measured cost of each model's passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from weakref import WeakKeyDictionary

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
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth
from outrider.pipelines.speculative.tenants import PerTenant
from outrider.pipelines.speculative.tree import Node
from outrider.pipelines.speculative.trees.static import TreePlan, grow_planned_tree
from outrider.platform.settings.schema import Checked, option

PRIOR = (0.7, 0.1, 0.04, 0.02, 0.012, 0.008)  # by rank
_PRIOR_WEIGHT = 16
_LARGEST = 32  # of the trees that are priced
_FIRST_REVIEW, _LAST_REVIEW = 32, 4096  # tokens between two plans, which doubles


@dataclass(frozen=True)
class Options(Checked):
    nodes: int | None = option(
        None, "Tokens in the tree; by default from the measured costs", low=1, high=128, search=(2, 24)
    )
    max_depth: int = option(6, "The most levels", low=1, high=16, search=(2, 8))
    rule: TreeRule = rule_option()


def planner(rates: Sequence[float]) -> Callable[[int, int], tuple[float, TreePlan]]:
    """Gives the best plan within so many nodes and levels, and how many of its tokens are expected to be accepted."""

    @cache
    def best(nodes: int, depth: int, rank: int = 0) -> tuple[float, TreePlan]:
        """For the children from this rank on."""
        if not nodes or not depth or rank == len(rates):
            return 0.0, ()
        splits = ((best(own, depth - 1), best(nodes - 1 - own, depth, rank + 1)) for own in range(nodes))
        plans = ((rates[rank] * (1 + gain) + more, (plan, *later)) for (gain, plan), (more, later) in splits)
        return max(plans, key=lambda each: each[0])

    return best


def choose_plan(options: Options, resources: DrafterContext, rates: Sequence[float]) -> TreePlan:
    best, target, draft = planner(rates), resources.target_cost, resources.draft_cost
    if options.nodes:
        return best(options.nodes, options.max_depth)[1]
    assert target and draft

    def speed(nodes: int, depth: int) -> float:
        return (1 + best(nodes, depth)[0]) / (depth * draft(-(-nodes // depth)) + target(1 + nodes))

    sizes = product(range(1, _LARGEST + 1), range(1, options.max_depth + 1))
    return best(*max(sizes, key=lambda size: speed(*size)))[1]


class HitRateTracker:
    """How often the committed token was the child of each rank, and the plan that follows from that."""

    def __init__(self, choose: Callable[[Sequence[float]], TreePlan]) -> None:
        self._choose, self.plan = choose, choose(PRIOR)
        self._hits, self._trials = [_PRIOR_WEIGHT * rate for rate in PRIOR], float(_PRIOR_WEIGHT)
        self._interval = self._due = _FIRST_REVIEW

    def observe(self, node: Node, tokens: Sequence[int]) -> None:
        """`tokens` were committed after the node."""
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
            self._interval = self._due = min(2 * self._interval, _LAST_REVIEW)


def drafter(options: Options, resources: DrafterContext) -> Drafter:
    surveys = PerTenant(partial(HitRateTracker, partial(choose_plan, options, resources)), holds_text=False)
    last = WeakKeyDictionary[History, tuple[Node, int]]()  # each sequence's root, and its length at the time

    def shape(root: Node, history: History) -> Growth:
        if history in last:
            before, length = last[history]
            surveys[history].observe(before, history.tokens[length:])
        last[history] = root, len(history.tokens)
        return grow_planned_tree(surveys[history].plan, root, history)

    return drafter_for(options.rule, resources, shape, len(PRIOR))


register(
    SpeculativeMethod(
        name="sequoia",
        summary="A small model fills the fixed tree that is best for its hit rates and for this machine.",
        paper="Chen et al., Sequoia: Scalable, Robust, and Hardware-aware Speculative Decoding",
        deviations="The hit rates are learned while it runs, for each tenant, and not beforehand. A node has at most "
        f"{len(PRIOR)} children, and the tree is priced for a batch of one. `rule=rejection` is the paper's.",
        options=Options,
        drafter=drafter,
        rule=chosen_rule,
        requires=lambda options: Requirements(DRAFT_MODEL_OR_HEAD, cost_tables=not options.nodes),
    )
)
