"""The base of drafters that work ahead of the target. Their tree outlives the round, and so does its cache.

Drafts on from the tokens that the target is still checking, and may fork where it starts.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from outrider.pipelines.speculative.drafter import Drafter, History, Sync
from outrider.pipelines.speculative.expander import Expander
from outrider.pipelines.speculative.tree import Node, Tree


@dataclass
class DraftChain:
    """Nodes that are to follow `start`, one beneath another."""

    history: History
    start: Node
    length: int
    nodes: list[Node] = field(default_factory=list)

    @property
    def tip(self) -> Node:
        return self.nodes[-1] if self.nodes else self.start


class PersistentTreeDrafter(Drafter):
    def __init__(self, guesser: Expander, choices: int) -> None:
        super().__init__()
        self.expander, self.needs, self._choices = guesser, guesser.needs, choices
        self._roots: dict[History, tuple[Node, int]] = {}  # each with the length of the text that it ends

    def root(self, history: History) -> Node:
        """The node of the last committed token, with all that was drafted beneath it."""
        root, length = self._roots.get(history) or (Node(history.tokens[-1]), len(history.tokens))
        if length < len(history.tokens):
            root = root.add_path(history.tokens[length:])[-1]
            root.make_root()
        self._roots[history] = root, len(history.tokens)
        return root

    def expand_nodes(self, nodes: Iterable[tuple[History, Node]]) -> None:
        """Finds the guesses of those that have none yet, in one pass."""
        frontiers = defaultdict(list)
        for history, node in nodes:
            if node.next_token_probs is None:
                frontiers[history].append(node)
        guesses = self.expander.expand(frontiers, self._choices) if frontiers else {}
        for frontier in frontiers.values():
            for node in frontier:
                node.next_token_probs = guesses.get(node, {})

    def grow(self, chains: list[DraftChain]) -> None:
        """Brings the chains to their lengths, with one pass for each step that any of them still lacks."""
        while chains := [chain for chain in chains if self.follow(chain)]:
            self.expand_nodes((chain.history, chain.tip) for chain in chains)

    def follow(self, chain: DraftChain) -> bool:
        """Takes the chain as far as it goes with no pass. Returns whether it now waits for one."""
        while len(chain.nodes) < chain.length:
            tip = chain.tip
            if not tip.children and not tip.next_token_probs:
                return tip.next_token_probs is None
            chain.nodes.append(next(iter(tip.children.values())) if tip.children else self.choose(chain))
        return False

    def choose(self, chain: DraftChain) -> Node:
        """Adds the child that continues a chain whose tip has guesses."""
        assert chain.tip.next_token_probs
        return chain.tip.add(*next(iter(chain.tip.next_token_probs.items())))

    def prefill(self, history: History) -> None:
        self.expander.prefill(history)

    def observe(self, history: History, sync: Sync) -> None:
        self.expander.observe(history, sync)

    def forget(self, history: History, finished: bool) -> None:
        self._roots.pop(history, None)
        self.expander.forget(history, finished)


DraftLengthFn = Callable[[list[History]], int]  # how many tokens to draft for each sequence of this batch


class AsyncDrafter(PersistentTreeDrafter):
    def __init__(self, guesser: Expander, window: DraftLengthFn, branches: int = 1) -> None:
        super().__init__(guesser, choices=branches)
        self._window, self._branches = window, branches

    def draft(self, histories: list[History]) -> list[Tree]:
        window, tips = self._window(histories), {h: self._tip(h) for h in histories if h.max_depth}
        self.expand_nodes(tips.items())
        branches = {
            history: [DraftChain(history, head, min(window, history.max_depth) - 1) for head in self._fork(tip)]
            for history, tip in tips.items()
        }
        self.grow([chain for chains in branches.values() for chain in chains])
        return [
            Tree.from_nodes(node for chain in branches.get(history, ()) for node in (chain.start, *chain.nodes))
            for history in histories
        ]

    def _tip(self, history: History) -> Node:
        root = self.root(history)
        return [root, *root.add_path(history.unverified_tokens)][-1]

    def _fork(self, tip: Node) -> list[Node]:
        """The more the first guess is in doubt, the more of them are followed."""
        guesses = tip.next_token_probs or {}
        count = max(1, math.ceil(self._branches * (1 - max(guesses.values(), default=1))))
        return [tip.children.get(token) or tip.add(token, chance) for token, chance in islice(guesses.items(), count)]
