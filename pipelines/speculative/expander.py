"""A source of guesses at any node of a tree, which is what a drafter needs to work ahead of the target."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from outrider.pipelines.speculative.drafter import Drafter, History, Needs, Sync
from outrider.pipelines.speculative.tree import Node, TokenProbs
from outrider.platform.core.segments import SamplingMetadata
from outrider.platform.sampling.sampler import Sampler


class Expander(ABC):
    needs = Needs()
    level_by_level = False  # whether a node takes a later pass than its parent, even if they are asked for together

    @abstractmethod
    def expand(self, frontiers: dict[History, list[Node]], choices: int) -> dict[Node, TokenProbs]:
        """Up to `choices` successors for each node, whose root is the last committed token. A node may get none."""

    @abstractmethod
    def forget(self, history: History, finished: bool = False) -> None:
        """Frees whatever was kept for the sequence."""

    @property
    def num_free_slots(self) -> int | None:
        """Free slots, which all its sequences share, if each node that it expands and each token read takes one."""
        return None

    def num_pending_tokens(self, history: History) -> int:
        """Starts a round for the sequence. Returns how many tokens it must read before it can guess."""
        return 1

    def prefill(self, history: History) -> None:  # noqa: B027 (optional)
        """Does early what the sequence's first guess would have to."""

    def observe(self, history: History, sync: Sync) -> None:  # noqa: B027 (optional)
        """Learns from what the target saw."""


def to_token_probs(tokens: Sequence[int], confidences: Sequence[float]) -> TokenProbs:
    """From a row of a readout, whose spare choices are padding."""
    return {token: min(sure, 1.0) for token, sure in zip(tokens, confidences, strict=True) if token >= 0 and sure > 0}


def forced_tokens(frontiers: dict[History, list[Node]]) -> dict[Node, TokenProbs]:
    """For those of the nodes after which a grammar leaves no choice."""
    return {
        node: {token: 1.0}
        for history, nodes in frontiers.items()
        if history.sampler.grammar
        for node in nodes
        if (token := history.sampler.forced_token(history.tokens, node.path)) is not None
    }


class GreedyExpander(Expander):
    """Hides the request's temperature from a guesser, so that its confidences are its probabilities."""

    def __init__(self, guesser: Expander) -> None:
        self._inner, self.needs, self.level_by_level = guesser, guesser.needs, guesser.level_by_level

    def expand(self, frontiers: dict[History, list[Node]], choices: int) -> dict[Node, TokenProbs]:
        samplers = {history: history.sampler for history in frontiers}
        try:
            for history, sampler in samplers.items():
                history.sampler = _Greedy(**vars(sampler))
            return self._inner.expand(frontiers, choices)
        finally:
            for history, sampler in samplers.items():
                history.sampler = sampler

    def forget(self, history: History, finished: bool = False) -> None:
        self._inner.forget(history, finished)

    @property
    def num_free_slots(self) -> int | None:
        return self._inner.num_free_slots

    def num_pending_tokens(self, history: History) -> int:
        return self._inner.num_pending_tokens(history)

    def prefill(self, history: History) -> None:
        self._inner.prefill(history)

    def observe(self, history: History, sync: Sync) -> None:
        self._inner.observe(history, sync)


class _Greedy(Sampler):
    def metadata(self, tokens: Sequence[int], path: Sequence[int] = ()) -> SamplingMetadata:
        return replace(super().metadata(tokens, path), temperature=0.0)


class DrafterAsExpander(Expander):
    """Asks a drafter that needs no model what it would draft, were a node's path committed."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter, self.needs = drafter, drafter.needs

    def expand(self, frontiers: dict[History, list[Node]], choices: int) -> dict[Node, TokenProbs]:
        forced = forced_tokens(frontiers)
        return {n: forced.get(n) or self._guess(h, n, choices) for h, nodes in frontiers.items() for n in nodes}

    def forget(self, history: History, finished: bool = False) -> None:
        self._drafter.forget(history, finished)

    def observe(self, history: History, sync: Sync) -> None:
        self._drafter.observe(history, sync)

    def _guess(self, history: History, node: Node, choices: int) -> TokenProbs:
        committed, limits = len(history.tokens), (history.max_depth, history.max_nodes)
        history.tokens += node.path
        history.num_assumed_tokens, history.max_depth, history.max_nodes = node.depth, 1, choices
        try:
            [tree] = self._drafter.draft([history])
        finally:
            del history.tokens[committed:]
            history.num_assumed_tokens, (history.max_depth, history.max_nodes) = 0, limits
        return dict(zip(tree.tokens, tree.confidences or [1.0] * len(tree.tokens), strict=True))
