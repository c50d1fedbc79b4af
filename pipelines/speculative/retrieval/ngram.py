"""An n-gram model that learns as it goes, and backs off to the longest context that it has seen.

Lookahead decoding's two structures: a window of Jacobi iterations, and the pool of phrases that it fills.
"""

import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.tree import Node

MAX_CONTEXTS = 100_000
MAX_SUCCESSORS = 32  # of each


class NgramModel:
    """The context that has gone unseen for longest is forgotten first, and so is the rarest successor."""

    def __init__(self, order: int) -> None:
        self._reach = order - 1
        self._counts = OrderedDict[tuple[int, ...], dict[int, float]]()

    def add(self, before: Sequence[int], token: int, weight: float = 1.0) -> None:
        for context in self._contexts(before):
            counts = self._counts[context] = self._counts.pop(context, {})
            count = counts.pop(token, 0)  # so that the latest comes last
            if len(counts) == MAX_SUCCESSORS:
                del counts[min(counts, key=counts.__getitem__)]
            counts[token] = count + weight
            if len(self._counts) > MAX_CONTEXTS:
                self._counts.popitem(last=False)

    def add_text(self, tokens: Sequence[int], start: int) -> None:
        """Adds the tokens from `start` on."""
        for place in range(start, len(tokens)):
            self.add(tokens[max(0, place - self._reach) : place], tokens[place])

    def successor_counts(self, before: Sequence[int]) -> dict[int, float]:
        """Each successor's count, the latest last. There are none for a token that was never followed."""
        return next(filter(None, map(self._counts.get, self._contexts(before))), {})

    def _contexts(self, before: Sequence[int]) -> list[tuple[int, ...]]:
        """Longest first."""
        return [tuple(before[-length:]) for length in range(min(self._reach, len(before)), 0, -1)]


TokenPath = tuple[int, ...]  # the tokens beneath a root, down to one node
SampledTokens = Mapping[TokenPath, int]  # a model's draw at each node of a tree that it has run


class NgramPool:
    """For each token, the latest few continuations that were seen."""

    def __init__(self, size: int) -> None:
        self._size, self._phrases = size, dict[int, list[TokenPath]]()

    def __getitem__(self, token: int) -> list[TokenPath]:
        """Latest first."""
        return self._phrases.get(token, [])

    def add(self, ngram: Sequence[int]) -> None:
        token, phrase = ngram[0], tuple(ngram[1:])
        self._phrases[token] = [phrase, *(other for other in self[token] if other != phrase)][: self._size]

    def replace(self, token: int, old: TokenPath, new: TokenPath) -> None:
        self._phrases[token] = list(dict.fromkeys(new if phrase == old else phrase for phrase in self[token]))

    def add_text(self, tokens: Sequence[int], start: int, ngram: int) -> None:
        """Adds the n-grams that end from `start` on."""
        for end in range(max(start + 1, ngram), len(tokens) + 1):
            self.add(tokens[end - ngram : end])


class JacobiWindow:
    """The last `ngram` - 1 iterations, oldest first. The oldest is a chain that starts at the root, and every other
    cell hangs beneath the older one in its column. So a column, with the draw at its foot, is an n-gram.
    """

    def __init__(self, tokens: Sequence[int], width: int, ngram: int) -> None:
        self._rows, self._ngram = [random.Random(len(tokens)).choices(tokens, k=width)], ngram

    def columns(self) -> list[TokenPath]:
        """The path to each one's foot."""
        oldest, *newer = self._rows
        return [(*oldest[1 : column + 1], *(row[column] for row in newer)) for column in range(len(oldest))]

    def advance(self, root: int, drawn: SampledTokens) -> Iterator[TokenPath]:
        """Takes one iteration, if all of the window was run. Returns the n-grams which that completes."""
        feet = self.columns()
        if not all(foot in drawn for foot in feet):
            return iter(())
        self._rows.append([drawn[foot] for foot in feet])
        if len(self._rows) < self._ngram:
            return iter(())
        oldest = self._rows.pop(0)
        return zip([root, *oldest[1:]], *self._rows, strict=True)


def merge_paths(paths: Iterable[TokenPath], history: History) -> list[Node]:
    """As much of the paths as a draft may hold, the first ones first. They share the nodes that they have in common."""
    root = Node(history.tokens[-1])
    nodes = dict.fromkeys(node for path in paths for node in root.add_path(path[: history.max_depth]))
    return list(nodes)[: history.max_nodes]
