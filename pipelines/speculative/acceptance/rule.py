"""Acceptance rules: which path of a verified tree to keep."""

from collections.abc import Callable, Sequence

from outrider.pipelines.speculative.tree import Tree
from outrider.platform.core.segments import Readout, SamplingMetadata

# Given each row's draw, a rule returns the rows kept, from the root's on, and the token after them.
# What it gives to `Tree.count` goes into the request's stats.
AcceptFunction = Callable[[Tree, Readout, Sequence[SamplingMetadata]], tuple[list[int], int]]


def accept_exact_match(tree: Tree, readout: Readout, draws: Sequence[SamplingMetadata] = ()) -> tuple[list[int], int]:
    """Follows the tree while it holds what the target itself drew. Exact at every temperature."""
    children = {edge: row for row, edge in enumerate(zip(tree.parents, tree.tokens, strict=True), 1)}
    rows = [0]
    while (edge := (rows[-1], readout.tokens[rows[-1]][0])) in children:
        rows.append(children[edge])
    return rows, edge[1]
