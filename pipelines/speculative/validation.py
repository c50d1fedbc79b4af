"""Checks a plug-in's draft before the target sees it, so that a mistake is reported and does not just cost speed."""

from operator import index

from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.core.errors import OutriderError


def validate_draft(tree: object, history: History, vocab_size: int, method: str) -> Tree:
    """Returns the draft with plain Python integers, cut to the request's limits. Raises if the draft is malformed."""
    if not isinstance(tree, Tree):
        raise OutriderError(f"{method} drafted a {type(tree).__name__}. Return a Tree for each history.")
    try:
        edges = list(zip(map(index, tree.tokens), map(index, tree.parents), strict=True))
    except (TypeError, ValueError):
        raise OutriderError(f"{method} drafted a Tree without one integer parent for each integer token.") from None
    kept = Tree(counts={name: int(amount) for name, amount in tree.counts.items()})
    kept_rows = {0: (0, 0)}  # each kept row's new row, and its depth
    for row, (token, parent) in enumerate(edges, 1):
        if not 0 <= token < vocab_size:
            raise OutriderError(f"{method} drafted token {token}, and the target's ids run from 0 to {vocab_size - 1}.")
        if not 0 <= parent < row:
            raise OutriderError(f"{method} gave row {row} the parent {parent}. Give an earlier row; the root is row 0.")
        if parent in kept_rows and kept_rows[parent][1] < history.max_depth and len(kept.tokens) < history.max_nodes:
            kept.tokens.append(token)
            kept.parents.append(kept_rows[parent][0])
            kept_rows[row] = len(kept.tokens), kept_rows[parent][1] + 1
    return kept
