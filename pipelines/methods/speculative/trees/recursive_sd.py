"""Recursive speculative decoding: the tree is a stochastic beam search, which samples chains without replacement.

Let every chain arrive after an exponential wait, at a rate of its probability. The beam holds the prefixes that
arrive first. A node arrives with its first child, and each later child waits on the probability that is left. So a
child's time says nothing of which token it holds, and the survivors among siblings are still samples.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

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
    node_rng,
    rule_option,
)
from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth
from outrider.pipelines.speculative.rng import RACE
from outrider.pipelines.speculative.tree import Node
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    width: int = option(2, "Tokens at each depth", low=1, high=16, search=(2, 4))
    draft_length: int = option(4, "The most levels", low=1, high=64, search=(2, 6))
    rule: TreeRule = rule_option()


def beam(options: Options, root: Node, history: History) -> Growth:
    times, nodes = {root: 0.0}, list[Node]()
    for _ in range(min(options.draft_length, history.max_depth)):
        if not times or len(nodes) == history.max_nodes:
            break
        yield list(times)
        arrivals = [arrival for node, time in times.items() for arrival in _arrivals(node, time, history)]
        arrivals.sort(key=lambda arrival: arrival[1])
        times = dict(arrivals[: min(options.width, history.max_nodes - len(nodes))])
        nodes += times
    return nodes


def _arrivals(node: Node, time: float, history: History) -> Iterator[tuple[Node, float]]:
    dice, rate = node_rng(history, node, RACE), node.value
    for child in node.children.values():
        yield child, time if child.proposal_probs else -child.value  # chosen tokens make an ordinary beam search
        rate -= child.value
        time += -math.log1p(-dice.uniform()) / rate if rate > 0 else math.inf


register(
    SpeculativeMethod(
        name="recursive-sd",
        summary="A small model drafts a tree by beam search, which samples chains without replacement.",
        paper="Jeon et al., Recursive Speculative Decoding",
        deviations="`rule=rejection` is the paper's RSD-S. Under `rule=match` the beam keeps the paths that are likeliest "
        "under the shared noise. The paper's RSD-C is `multi-candidate-sd`.",
        options=Options,
        drafter=lambda options, resources: drafter_for(options.rule, resources, partial(beam, options), options.width),
        rule=chosen_rule,
        requires=Requirements(DRAFT_MODEL_OR_HEAD),
    )
)
