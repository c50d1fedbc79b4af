"""A drafter made of a guesser and a shape, which says what to expand next and when to stop."""

from collections.abc import Callable, Generator
from typing import cast

from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History, Sync
from outrider.pipelines.speculative.drafters.draft_model import DraftModelExpander, make_expander
from outrider.pipelines.speculative.expander import Expander
from outrider.pipelines.speculative.tree import Node, TokenProbs, Tree

# A shape yields the nodes to expand, finds their children attached when it resumes, and returns the nodes to send.
# What it adds to `History.counts` goes into the request's stats.
Growth = Generator[list[Node], None, list[Node]]
TreePolicy = Callable[[Node, History], Growth]


class TreeDrafter(Drafter):
    def __init__(self, source: DrafterContext | Expander, shape: TreePolicy, choices: int) -> None:
        """Given resources, it guesses with the decoder's `draft`."""
        super().__init__()
        self.expander = source if isinstance(source, Expander) else make_expander(source)
        self.needs = self.expander.needs
        self._shape, self._choices = shape, choices

    def draft(self, histories: list[History]) -> list[Tree]:
        trees = dict.fromkeys(histories, Tree())
        roots = {history: Node(history.tokens[-1]) for history in histories if history.max_depth}
        growing = {history: self._shape(root, history) for history, root in roots.items()}
        while growing:  # all the sequences take each step in one pass
            frontiers = {}
            for history, growth in list(growing.items()):
                try:
                    frontiers[history] = next(growth)
                except StopIteration as done:
                    trees[history] = self.pack(roots[history], done.value)
                    del growing[history]
            guessed = self.expander.expand(frontiers, self._choices)
            for history, nodes in frontiers.items():
                for node in filter(guessed.get, nodes):
                    self.attach(history, node, guessed[node])
        return list(trees.values())

    def attach(self, history: History, node: Node, guesses: TokenProbs) -> None:
        for token, confidence in guesses.items():
            node.add(token, confidence)

    def pack(self, root: Node, nodes: list[Node]) -> Tree:
        return Tree.from_nodes(nodes)

    def observe(self, history: History, sync: Sync) -> None:
        self.expander.observe(history, sync)

    def prefill(self, history: History) -> None:
        self.expander.prefill(history)

    def forget(self, history: History, finished: bool) -> None:
        self.expander.forget(history, finished)


class ChainDrafter(TreeDrafter):
    """For a shape that is a chain of a fixed length. Where it can, the device grows that with no help from the host."""

    def __init__(self, source: DrafterContext | Expander, shape: TreePolicy, length: int) -> None:
        super().__init__(source, shape, choices=1)
        self._length = length

    def draft(self, histories: list[History]) -> list[Tree]:
        if not isinstance(self.expander, DraftModelExpander) or not all(map(self.expander.can_roll_out, histories)):
            return super().draft(histories)
        chains = self.expander.roll_out({h: min(self._length, h.max_depth) for h in histories if h.max_depth})
        return [Tree.chain(cast(list[int], chains.get(history, []))) for history in histories]
