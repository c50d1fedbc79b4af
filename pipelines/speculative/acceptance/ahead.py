"""Applies an acceptance rule in a decode loop whose drafter runs ahead of the target.

There the target's last row judges draft tokens that have no rows of their own yet. The rule still sees one whole tree.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from outrider.pipelines.engine.outputs import Stats
from outrider.pipelines.speculative.acceptance.rule import AcceptanceRule, Accepted
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.core.segments import Readout, Segment

_T = TypeVar("_T")


class DraftTokens(NamedTuple):
    """Some of the tokens of a draft, given by their indices in it."""

    draft: Tree
    indices: list[int]


def accept_ahead(
    rule: AcceptanceRule, chain: DraftTokens, following: DraftTokens, segment: Segment, readout: Readout, stats: Stats
) -> Accepted:
    """Judges a chain that the target has computed, and then the candidates for the token `following` that chain.

    Returns only rows that the target has computed. An accepted candidate is returned as the token after them.
    """
    tree, last = Tree(), len(chain.indices)
    for (draft, indices), is_chain in ((chain, True), (following, False)):
        for index in indices:
            parent = len(tree.tokens) if is_chain else last
            tree.tokens.append(draft.tokens[index])
            tree.parents.append(parent)
            if probs := draft.proposal_probs.get(index + 1):
                tree.proposal_probs[len(tree.tokens)] = probs
            if probs := draft.next_token_probs.get(draft.parents[index]):
                tree.next_token_probs[parent] = probs

    # The candidates get copies of the last row. A rule reads those only to choose a further token, which is dropped.
    padded = [*range(last + 1), *[last] * len(following.indices)]
    outputs = Readout(
        tokens=_select(readout.tokens, padded),
        alternatives=_select(readout.alternatives, padded),
        logprobs=_select(readout.logprobs, padded),
        logits=None if readout.logits is None else readout.logits[padded],
    )
    rows, token = rule.accept(tree, outputs, _select(segment.output_spec.sampling, padded))
    for name, amount in tree.counts.items():
        stats.count(name, amount)
    return (rows[:-1], tree.tokens[rows[-1] - 1]) if rows[-1] > last else (rows, token)


def _select(values: Sequence[_T], rows: list[int]) -> list[_T]:
    return [values[row] for row in rows] if values else []
