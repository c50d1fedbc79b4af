"""The draft tree of `auto`, which merges copies from the request's own text with a drafter's predictions."""

from outrider.pipelines.methods.speculative.auto.estimator import AcceptanceEstimator, DraftFeatures, RunningRate
from outrider.pipelines.methods.speculative.auto.successor_table import SuccessorTable
from outrider.pipelines.speculative.drafter import History, Sync
from outrider.pipelines.speculative.retrieval.corpus import Positions, TokenCorpus
from outrider.pipelines.speculative.tree import Node, TokenProbs, Tree

_LONGEST_MATCH = 20
_MAX_OCCURRENCES = 16  # how many of a match's latest occurrences are followed
_MAX_COPIED_CHILDREN = 3  # the most copied children of a node
_MAX_TABLE_CHILDREN = 5  # the most children of a node from the successor table

# For each successor, the length of the match that it follows, and the positions after it.
_Copies = dict[int, tuple[int, Positions]]


class MergedTree:
    """One request's tree. Predictions come from the draft model, or else from the successor table."""

    def __init__(self, history: History, estimator: AcceptanceEstimator, table: SuccessorTable | None) -> None:
        self.history = history
        self._estimator, self._table, self._text = estimator, table, TokenCorpus()
        self._sampled = history.sampler.params.temperature > 0
        self.root = Node(history.tokens[-1])
        self.expanded: dict[Node, TokenProbs] = {}  # the draft model's top-k at each node that it has expanded
        self._copies: dict[Node, _Copies] = {}
        self._rates: dict[Node, RunningRate] = {}

    def observe(self, sync: Sync) -> None:
        """Adds the target's top-k at each row of the last tree to the successor table."""
        if self._table:
            for path, logprobs in sync.top_logprobs.items():
                self._table.update(self._pair(path), logprobs)

    def update_rates(self, first_choice: RunningRate) -> None:
        """Scores every node along the newly committed tokens, whether or not the node was sent to the target."""
        committed = self.history.tokens[self._text.size :]
        for node, token in zip([self.root, *self.root.match_path(committed)], committed, strict=False):
            for child in node.children.values():
                self._rates[child].observe(child.token == token)
            if probs := self.expanded.get(node):
                first_choice.observe(next(iter(probs)) == token)

    def restart(self) -> None:
        self._text.sync(self.history.tokens)
        self.root, self.expanded, self._copies, self._rates = Node(self.history.tokens[-1]), {}, {}, {}

    def grow(self, floor: float, max_depth: int) -> list[Node]:
        """Updates each node's value and adds children beneath it. Returns the nodes whose value is at least `floor`."""
        queue = [self.root]
        for node in queue:
            if node.depth < max_depth:
                self._update_children(node)
                queue += (child for child in node.children.values() if child.value >= floor)
        return queue[1:]

    def to_tree(self, nodes: list[Node]) -> Tree:
        tree = Tree.from_nodes(nodes)
        tree.copied_rows.update(row for row, n in enumerate(nodes, 1) if n.parent and n.token in self._copies[n.parent])
        return tree

    def _update_children(self, node: Node) -> None:
        copies, probs, table_context = self._copies_under(node), self.expanded.get(node), 0
        if self._table:
            predicted, knew_pair = self._table.predict(self._pair(node.path), _MAX_TABLE_CHILDREN)
            probs, table_context = (predicted, 1 + knew_pair) if predicted else (None, 0)
        for token in (*copies, *(probs or ())):
            length = copies[token][0] if token in copies else 0
            confidence = None if probs is None else probs.get(token, 0.0)
            child = node.children.get(token) or node.add(token, 0.0)
            features = DraftFeatures(self._sampled, length, bool(length) and len(copies) > 1, confidence, table_context)
            self._rates[child] = self._estimator.rate(features)
        total = max(1.0, sum(self._rates[child].value for child in node.children.values()))
        for child in node.children.values():
            child.chance = self._rates[child].value / total
            child.value = node.value * child.chance

    def _pair(self, path: tuple[int, ...]) -> tuple[int, ...]:
        """The last two tokens of the text that ends with this path."""
        end = self._text.size
        return (*self.history.tokens[max(0, end - 2) : end], *path)[-2:]

    def _copies_under(self, node: Node) -> _Copies:
        if node not in self._copies:
            if node.parent and node.token in self._copies[node.parent]:
                length, positions = self._copies[node.parent][node.token]
                length += 1
            else:
                matches = self._text.matches([*self.history.tokens[-_LONGEST_MATCH:], *node.path][-_LONGEST_MATCH:])
                if not matches:
                    return self._copies.setdefault(node, {})
                length, positions = len(matches), matches[-1][-_MAX_OCCURRENCES:]
            successors = list(self._text.successors(positions).items())[:_MAX_COPIED_CHILDREN]
            self._copies[node] = {token: (length, after) for token, after in successors}
        return self._copies[node]
