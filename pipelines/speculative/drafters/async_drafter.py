"""Drafters that work ahead of the target. Their trees, and the KV entries of those trees, outlive the round."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean

from outrider.pipelines.speculative.draft_sampling import DraftSampler
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, grow_trees
from outrider.pipelines.speculative.expander import Expander, Frontiers, GreedyExpander
from outrider.pipelines.speculative.tree import Node, Tree

_ASSUMED_ACCEPTANCE = 0.8  # matters only where a wider forward pass costs more
_MAX_LENGTH = 32
_MODEL_FREE_LENGTH = 5  # for a drafter with no model, whose steps cost next to nothing


@dataclass
class DraftChain:
    """A chain of `length` nodes that is being grown beneath `start`."""

    history: History
    start: Node
    length: int
    nodes: list[Node] = field(default_factory=list)

    @property
    def tip(self) -> Node:
        return self.nodes[-1] if self.nodes else self.start


class PersistentTreeDrafter(Drafter):
    """Keeps each request's tree between rounds. A commit moves the root down, so a rejection needs no rollback."""

    def __init__(self, expander: Expander, num_candidates: int, sampler: DraftSampler) -> None:
        self.expander = GreedyExpander(expander) if sampler.samples else expander
        super().__init__(self.expander)
        self._num_candidates, self._sampler = sampler.top_k(num_candidates), sampler
        # Each root, with the length of the text that it ends.
        self._roots: dict[History, tuple[Node, int]] = self.per_request()

    def root(self, history: History) -> Node:
        """Returns the node of the last committed token, with everything that was drafted beneath it."""
        root, length = self._roots.get(history) or (Node(history.tokens[-1]), len(history.tokens))
        if length < len(history.tokens):
            root = root.add_path(history.tokens[length:])[-1]
            root.make_root()
        self._roots[history] = root, len(history.tokens)
        return root

    def expand_nodes(self, frontiers: Frontiers) -> None:
        """Sets `next_token_probs` on the nodes that have not been expanded yet, in one call of the expander."""
        new = {h: rest for h, nodes in frontiers.items() if (rest := [n for n in nodes if n.next_token_probs is None])}
        probs = self.expander.expand(new, self._num_candidates) if new else {}
        for nodes in new.values():
            for node in nodes:
                node.next_token_probs = probs.get(node, {})

    def grow(self, chains: list[DraftChain]) -> None:
        """Brings all the chains to their lengths together."""
        grow_trees({self.extend_chain(chain): chain.history for chain in chains}, self.expand_nodes)

    def extend_chain(self, chain: DraftChain) -> Growth:
        """Follows the nodes that were drafted earlier, and yields the chain's tip whenever that must be expanded."""
        while len(chain.nodes) < chain.length:
            tip = chain.tip
            if not tip.children and tip.next_token_probs is None:
                yield [tip]
            if not tip.children and tip.next_token_probs:
                self.add_child(chain)
            if not tip.children:
                break
            chain.nodes.append(next(iter(tip.children.values())))
        return chain.nodes

    def add_child(self, chain: DraftChain) -> None:
        """Chooses the token that follows the chain's expanded tip, and adds its node to the tree."""
        assert chain.tip.next_token_probs
        self._sampler.add_children(chain.history, chain.tip, chain.tip.next_token_probs, 1)


class AsyncDrafter(PersistentTreeDrafter):
    """Drafts on from the tokens that the target is still verifying. The draft may fork at its first token."""

    def __init__(self, expander: Expander, context: DrafterContext, length: int | None, branches: int = 1) -> None:
        """If `length` is None, the cost tables choose the draft length for each batch."""
        super().__init__(expander, branches, context.draft_sampler)
        self._draft_length, self._max_branches = overlapped_draft_length(length, context), branches

    def draft(self, histories: list[History]) -> list[Tree]:
        length, tips = self._draft_length(histories), {h: self._last_unverified(h) for h in histories if h.max_depth}
        self.expand_nodes({history: [tip] for history, tip in tips.items()})
        branches: dict[History, list[DraftChain]] = {}
        for history, tip in tips.items():
            remaining = min(length, history.max_depth) - 1
            branches[history] = [DraftChain(history, first, remaining) for first in self._fork(history, tip)]
        self.grow([chain for chains in branches.values() for chain in chains])
        trees = dict.fromkeys(histories, Tree())
        for history, chains in branches.items():
            nodes = [node for chain in chains for node in (chain.start, *chain.nodes)]
            trees[history] = self._sampler.to_tree(tips[history], nodes)
        return list(trees.values())

    def _last_unverified(self, history: History) -> Node:
        root = self.root(history)
        return [root, *root.add_path(history.unverified_tokens)][-1]

    def _fork(self, history: History, tip: Node) -> list[Node]:
        """Returns the first node of each branch. The lower the top confidence is, the more branches there are."""
        probs = tip.next_token_probs or {}
        count = max(1, math.ceil(self._max_branches * (1 - max(probs.values(), default=1))))
        self._sampler.add_children(history, tip, probs, count)
        return list(tip.children.values())[:count]


def overlapped_draft_length(length: int | None, context: DrafterContext) -> Callable[[list[History]], int]:
    """Returns a function from a batch to its draft length: `length` if set, or else the fastest by the cost tables.

    Where the target's forward pass costs the same at any width, that is the ratio of the two models' speeds, so both
    finish together. On a CPU a wider pass costs more, and the draft is cut to the length that still pays.
    """
    target, draft = context.target_cost, context.draft_cost
    if length or not target or not draft:
        return lambda histories: length or _MODEL_FREE_LENGTH

    @cache
    def best(batch: int, context_length: int) -> int:
        def rate(size: int) -> float:
            """Between two rejections there is one round with a single row, and some rounds with `size` rows."""
            drafting = size * draft(batch, batch, context_length)
            narrow, wide = (max(drafting, target(batch * width, batch, context_length)) for width in (1, size))
            return 1 / (narrow + wide * (_ASSUMED_ACCEPTANCE / (1 - _ASSUMED_ACCEPTANCE**size)))

        return max(range(1, _MAX_LENGTH + 1), key=rate)

    def for_batch(histories: list[History]) -> int:
        context_length = round(fmean(len(history.tokens) for history in histories))
        return best(len(histories), 1 << context_length.bit_length() >> 1)  # rounded down to a power of two

    return for_batch
