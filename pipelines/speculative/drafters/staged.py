"""Drafting for the drafter: a cheaper source hints at a draft model's next nodes, which then ride along in its pass.

A node that has been run is expanded without another pass. The guesses are the model's own, so the draft is unchanged.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping

from outrider.pipelines.speculative.drafter import DrafterContext, History
from outrider.pipelines.speculative.drafters.draft_model import make_expander
from outrider.pipelines.speculative.expander import Expander
from outrider.pipelines.speculative.retrieval.ngram import TokenPath
from outrider.pipelines.speculative.tree import Node, TokenProbs


class StagedExpander(Expander):
    """For a shape that grows level by level."""

    def __init__(self, resources: DrafterContext) -> None:
        self._model = make_expander(resources)
        self._roots: dict[History, tuple[Node, Node]] = {}  # the shape's, and that of all the nodes run this round

    @abstractmethod
    def hints(self, history: History, node: Node) -> Iterable[TokenPath]:
        """What may follow the node."""

    @abstractmethod
    def learn(self, history: History, node: Node, guesses: Mapping[TokenPath, TokenProbs]) -> None:
        """Is told the model's guesses after the node, and along those hints."""

    def expand(self, frontiers: dict[History, list[Node]], choices: int) -> dict[Node, TokenProbs]:
        twins = {node: self._twin(history, node) for history, nodes in frontiers.items() for node in nodes}
        hinted = {
            (history, node): self._with_hints(history, node, twins[node])
            for history, nodes in frontiers.items()
            for node in nodes
            if twins[node].next_token_probs is None
        }
        rows: dict[History, list[Node]] = {}
        for (history, _), nodes in hinted.items():
            rows.setdefault(history, []).extend(nodes)
        guesses = self._model.expand(rows, choices)
        for (history, node), nodes in hinted.items():
            for row in nodes:
                row.next_token_probs = guesses.get(row, {})
            self.learn(
                history, node, {row.path[node.depth :]: row.next_token_probs for row in nodes if row.next_token_probs}
            )
        return {node: twin.next_token_probs or {} for node, twin in twins.items()}

    def prefill(self, history: History) -> None:
        self._model.prefill(history)

    def forget(self, history: History, finished: bool = False) -> None:
        self._roots.pop(history, None)
        self._model.forget(history, finished)

    def _twin(self, history: History, node: Node) -> Node:
        """The shape's tree holds only the model's guesses, so the hints are grafted to another."""
        if not node.parent and (history not in self._roots or self._roots[history][0] is not node):
            self._roots[history] = node, Node(node.token)
        root = self._roots[history][1]
        return [root, *root.add_path(node.path)][-1]

    def _with_hints(self, history: History, node: Node, twin: Node) -> list[Node]:
        if not history.sampler.grammar:  # hints know nothing of a grammar
            for hint in self.hints(history, node):
                twin.add_path(hint[: history.max_depth - 1 - node.depth])
        return [twin, *twin.descendants()]
