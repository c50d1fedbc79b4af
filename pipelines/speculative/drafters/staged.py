"""Staged speculation: a cheaper source predicts the draft model's next nodes, which are computed in the same pass.

A node that was computed early is later expanded with no forward pass. The candidates are still the draft model's own,
so the draft does not change.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping

from outrider.pipelines.speculative.drafter import DrafterContext, History
from outrider.pipelines.speculative.drafters.factory import make_expander
from outrider.pipelines.speculative.expander import Expander, Frontiers
from outrider.pipelines.speculative.retrieval.ngram import TokenPath
from outrider.pipelines.speculative.tree import Node, TokenProbs


class StagedExpander(Expander):
    """Wraps the draft model's expander, for a tree policy that grows level by level. A subclass gives the hints."""

    def __init__(self, context: DrafterContext) -> None:
        self.expander = make_expander(context)
        super().__init__(self.expander)
        # The tree policy's root, and the root of the shadow tree.
        self._roots: dict[History, tuple[Node, Node]] = self.per_request()

    @abstractmethod
    def hints(self, history: History, node: Node) -> Iterable[TokenPath]:
        """Returns paths that are likely to follow the node."""

    @abstractmethod
    def learn(self, history: History, node: Node, probs: Mapping[TokenPath, TokenProbs]) -> None:
        """Receives the draft model's candidates at the node and along its hints, by their paths from the node."""

    def expand(self, frontiers: Frontiers, num_candidates: int) -> dict[Node, TokenProbs]:
        shadows = {node: self._shadow(history, node) for history, nodes in frontiers.items() for node in nodes}
        hinted = {
            (history, node): self._with_hints(history, node, shadows[node])
            for history, nodes in frontiers.items()
            for node in nodes
            if shadows[node].next_token_probs is None
        }
        batch: Frontiers = {}
        for (history, _), nodes in hinted.items():
            batch.setdefault(history, []).extend(nodes)
        probs = self.expander.expand(batch, num_candidates)
        for (history, node), nodes in hinted.items():
            for shadow in nodes:
                shadow.next_token_probs = probs.get(shadow, {})
            self.learn(history, node, {each.path[node.depth :]: probs[each] for each in nodes if probs.get(each)})
        return {node: shadow.next_token_probs or {} for node, shadow in shadows.items()}

    def _shadow(self, history: History, node: Node) -> Node:
        """Returns the node's copy in the shadow tree, which also holds the hints that the policy must not see."""
        if not node.parent and (history not in self._roots or self._roots[history][0] is not node):
            self._roots[history] = node, Node(node.token)
        root = self._roots[history][1]
        return [root, *root.add_path(node.path)][-1]

    def _with_hints(self, history: History, node: Node, shadow: Node) -> list[Node]:
        if not history.sampler.grammar:  # a hint might break the grammar
            for hint in self.hints(history, node):
                shadow.add_path(hint[: history.max_depth - 1 - node.depth])
        return [shadow, *shadow.descendants()]
