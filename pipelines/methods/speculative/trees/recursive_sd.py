"""Recursive speculative decoding: the tree is a stochastic beam search, which samples chains without replacement.

Think of each chain as arriving after an exponential wait, at a rate equal to its probability. The beam holds the
prefixes that arrive first. A node's first child arrives with the node, and each later child waits at the rate of the
remaining probability. So a child's arrival time is independent of its token, and the siblings that stay in the beam are
still samples.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.acceptance.rule import rule_option
from outrider.pipelines.speculative.draft_sampling import node_rng
from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.rng import BEAM
from outrider.pipelines.speculative.tree import Node
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `recursive-sd`."""

    width: int = option(2, "The number of tokens at each depth of the tree", low=1, high=16, search=(2, 4))
    draft_length: int = option(4, "The greatest depth of the draft tree", low=1, high=64, search=(2, 6))
    rule: str = rule_option()


def grow_beam(options: Options, root: Node, history: History) -> Growth:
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
    rng, rate = node_rng(history, node, BEAM), node.value
    for child in node.children.values():
        yield child, time if child.proposal_probs else -child.value  # without sampling, it is ordinary beam search
        rate -= child.value
        time += -math.log1p(-rng.uniform()) / rate if rate > 0 else math.inf


register_speculative(
    name="recursive-sd",
    summary="A draft model drafts a tree by stochastic beam search, which samples chains without replacement.",
    paper="Jeon et al., Recursive Speculative Decoding",
    deviations="`rule=rejection` gives the paper's RSD-S. With `rule=match`, the beam keeps the paths that are "
    "likeliest under the shared noise. The paper's RSD-C is `multi-candidate-sd`.",
    options=Options,
    drafter=lambda options, context: TreeDrafter(context, partial(grow_beam, options), options.width),
    drafts_trees=True,
    requires=Requirements(DRAFT_MODEL_OR_HEAD),
)
