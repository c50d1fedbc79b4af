"""One sequence's tree: what its own text repeats, merged with a draft model's guesses or the target's habits."""

from outrider.pipelines.methods.speculative.auto.acceptance_estimator import (
    AcceptanceEstimator,
    DraftFeatures,
    RunningRate,
)
from outrider.pipelines.methods.speculative.auto.successor_table import SuccessorTable
from outrider.pipelines.speculative.drafter import History, Sync
from outrider.pipelines.speculative.retrieval.corpus import Positions, TokenCorpus
from outrider.pipelines.speculative.tree import Node, TokenProbs, Tree

_LONGEST_MATCH = 20
_PLACES = 16  # the latest occurrences that are followed
_COPIES = 3  # the most copied children of a node
_RECALLED = 5  # and the most from habit

_Copies = dict[int, tuple[int, Positions]]  # for each successor: the length of the match that it follows, and where


class MergedTree:
    def __init__(self, history: History, odds: AcceptanceEstimator, habits: SuccessorTable | None) -> None:
        self.history = history
        self._odds, self._habits, self._text = odds, habits, TokenCorpus()
        self._sampled = history.sampler.params.temperature > 0
        self.root = Node(history.tokens[-1])
        self.expanded: dict[Node, TokenProbs] = {}  # the nodes that the draft model has run
        self._copies: dict[Node, _Copies] = {}
        self._rates: dict[Node, RunningRate] = {}

    def observe(self, sync: Sync) -> None:
        """Takes in what the target predicted at each row of this tree."""
        if self._habits:
            for path, logprobs in sync.top_logprobs.items():
                self._habits.update(self._pair(path), logprobs)

    def update_rates(self, first_choice: RunningRate) -> None:
        """Scores every guess along the text that was since committed, whether or not it was sent to the target."""
        committed = self.history.tokens[self._text.size :]
        for node, token in zip([self.root, *self.root.match_path(committed)], committed, strict=False):
            for child in node.children.values():
                self._rates[child].observe(child.token == token)
            if guesses := self.expanded.get(node):
                first_choice.observe(next(iter(guesses)) == token)

    def restart(self) -> None:
        self._text.sync(self.history.tokens)
        self.root, self.expanded, self._copies, self._rates = Node(self.history.tokens[-1]), {}, {}, {}

    def grow(self, floor: float, max_depth: int) -> list[Node]:
        """Values each node by all the evidence so far, and copies beneath it. Returns those worth `floor` or more."""
        queue = [self.root]
        for node in queue:
            if node.depth < max_depth:
                self._weigh_children(node)
                queue += (child for child in node.children.values() if child.value >= floor)
        return queue[1:]

    def to_tree(self, nodes: list[Node]) -> Tree:
        tree = Tree.from_nodes(nodes)
        tree.copied_rows.update(row for row, n in enumerate(nodes, 1) if n.parent and n.token in self._copies[n.parent])
        return tree

    def _weigh_children(self, node: Node) -> None:
        copies, guesses, recalled = self._copies_under(node), self.expanded.get(node), 0
        if self._habits:
            habitual, knew_pair = self._habits.predict(self._pair(node.path), _RECALLED)
            guesses, recalled = (habitual, 1 + knew_pair) if habitual else (None, 0)
        for token in (*copies, *(guesses or ())):
            length = copies[token][0] if token in copies else 0
            confidence = None if guesses is None else guesses.get(token, 0.0)
            child = node.children.get(token) or node.add(token, 0.0)
            evidence = DraftFeatures(self._sampled, length, bool(length) and len(copies) > 1, confidence, recalled)
            self._rates[child] = self._odds.rate(evidence)
        total = max(1.0, sum(self._rates[child].value for child in node.children.values()))
        for child in node.children.values():
            child.chance = self._rates[child].value / total
            child.value = node.value * child.chance

    def _pair(self, path: tuple[int, ...]) -> tuple[int, ...]:
        """The last two tokens of a node's text."""
        end = self._text.size
        return (*self.history.tokens[max(0, end - 2) : end], *path)[-2:]

    def _copies_under(self, node: Node) -> _Copies:
        if node not in self._copies:
            if node.parent and node.token in self._copies[node.parent]:
                length, places = self._copies[node.parent][node.token]
                length += 1
            else:
                matches = self._text.matches([*self.history.tokens[-_LONGEST_MATCH:], *node.path][-_LONGEST_MATCH:])
                if not matches:
                    return self._copies.setdefault(node, {})
                length, places = len(matches), matches[-1][-_PLACES:]
            successors = list(self._text.successors(places).items())[:_COPIES]
            self._copies[node] = {token: (length, after) for token, after in successors}
        return self._copies[node]
