"""Drafters that work ahead of the target. Their trees, and the KV entries of those trees, outlive the round."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from outrider.pipelines.speculative.draft_sampling import DraftSampler
from outrider.pipelines.speculative.drafter import Drafter, History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, grow_trees
from outrider.pipelines.speculative.expander import Expander, Frontiers, GreedyExpander
from outrider.pipelines.speculative.tree import Node, Tree

DraftLengthFn = Callable[[list[History]], int]  # how many tokens to draft for each request of this batch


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
        self._roots: dict[History, tuple[Node, int]] = {}  # each root, with the length of the text that it ends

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

    def forget(self, history: History, finished: bool) -> None:
        self._roots.pop(history, None)
        super().forget(history, finished)


class AsyncDrafter(PersistentTreeDrafter):
    """Drafts on from the tokens that the target is still verifying. The draft may fork at its first token."""

    def __init__(
        self, expander: Expander, draft_length: DraftLengthFn, sampler: DraftSampler, branches: int = 1
    ) -> None:
        super().__init__(expander, branches, sampler)
        self._draft_length, self._max_branches = draft_length, branches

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
