"""The interface of an acceptance rule, which decides what part of a verified draft is kept, and the default rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from outrider.pipelines.speculative.drafter import Needs
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.core.segments import Readout, SamplingMetadata
from outrider.platform.sampling.params import GREEDY_BELOW, SamplingParams

Exactness = Literal["exact", "same-distribution", "lossy"]

# The function is given the draft, the target's outputs, and the sampling settings of each row. It returns the accepted
# rows, starting with the root, and the token that follows them. What it passes to `Tree.count` joins the request's stats.
AcceptFunction = Callable[[Tree, Readout, Sequence[SamplingMetadata]], tuple[list[int], int]]


@dataclass(frozen=True)
class AcceptanceRule:
    """An acceptance function, with its effect on the output and what it reads from the target's forward pass."""

    accept: AcceptFunction
    exactness: Exactness = "exact"
    needs: Needs = Needs()  # noqa: RUF009 (it is frozen)

    def for_request(self, params: SamplingParams) -> "AcceptanceRule":
        """The rule to apply to a request with these parameters."""
        if self.exactness == "same-distribution" and params.temperature < GREEDY_BELOW:
            return EXACT_MATCH  # which gives the same tokens without the logits
        if self.exactness == "lossy" and params.logprobs is not None:  # for tokens that the target did not sample
            return replace(self, needs=replace(self.needs, logits=True))
        return self


def accept_exact_match(
    tree: Tree, readout: Readout, sampling: Sequence[SamplingMetadata] = ()
) -> tuple[list[int], int]:
    """Accepts draft tokens for as long as they equal the target's own samples. It is exact at every temperature."""
    children = {edge: row for row, edge in enumerate(zip(tree.parents, tree.tokens, strict=True), 1)}
    rows = [0]
    while (edge := (rows[-1], readout.tokens[rows[-1]][0])) in children:
        rows.append(children[edge])
    return rows, edge[1]


EXACT_MATCH = AcceptanceRule(accept_exact_match)
