"""N-gram structures: an online back-off model, and lookahead decoding's n-gram pool and Jacobi window."""

import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.tree import Node

MAX_CONTEXTS = 100_000
MAX_SUCCESSORS = 32  # for each context

TokenPath = tuple[int, ...]  # the tokens beneath a tree's root, down to one node
SampledTokens = Mapping[TokenPath, int]  # the token that a model sampled at each node of a tree


class NgramModel:
    """An n-gram model that learns online, and backs off to the longest context that it has seen.

    When it is full, it evicts the least recently updated context, or a context's rarest successor.
    """

    def __init__(self, order: int) -> None:
        self._max_context = order - 1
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
        for position in range(start, len(tokens)):
            self.add(tokens[max(0, position - self._max_context) : position], tokens[position])

    def successor_counts(self, before: Sequence[int]) -> dict[int, float]:
        """Returns the counts after the longest known context, with the most recent successor last. It may be empty."""
        return next(filter(None, map(self._counts.get, self._contexts(before))), {})

    def _contexts(self, before: Sequence[int]) -> list[tuple[int, ...]]:
        """Returns the suffixes that the model conditions on, longest first."""
        return [tuple(before[-length:]) for length in range(min(self._max_context, len(before)), 0, -1)]


class NgramPool:
    """Keeps the `size` most recent phrases that followed each token."""

    def __init__(self, size: int) -> None:
        self._size, self._phrases = size, dict[int, list[TokenPath]]()

    def __getitem__(self, token: int) -> list[TokenPath]:
        """Returns the token's phrases, most recent first."""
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
    """The last `ngram` - 1 Jacobi iterations, as rows of `width` tokens, oldest first.

    In the draft tree, the oldest row is a chain that starts at the root. Every other token is a child of the token in
    the same column of the row before. So a column, with the token that is sampled at its leaf, is an n-gram.
    """

    def __init__(self, tokens: Sequence[int], width: int, ngram: int) -> None:
        self._rows, self._ngram = [random.Random(len(tokens)).choices(tokens, k=width)], ngram

    def columns(self) -> list[TokenPath]:
        """Returns the path to each column's leaf."""
        oldest, *newer = self._rows
        return [(*oldest[1 : column + 1], *(row[column] for row in newer)) for column in range(len(oldest))]

    def advance(self, root: int, sampled: SampledTokens) -> Iterator[TokenPath]:
        """Adds an iteration, if the whole window was computed. Returns the n-grams that the iteration completes."""
        leaves = self.columns()
        if not all(leaf in sampled for leaf in leaves):
            return iter(())
        self._rows.append([sampled[leaf] for leaf in leaves])
        if len(self._rows) < self._ngram:
            return iter(())
        oldest = self._rows.pop(0)
        return zip([root, *oldest[1:]], *self._rows, strict=True)


def merge_paths(paths: Iterable[TokenPath], history: History) -> list[Node]:
    """Merges the paths into one tree, and returns as many nodes as the request's limits allow, earlier paths first."""
    root = Node(history.tokens[-1])
    nodes = dict.fromkeys(node for path in paths for node in root.add_path(path[: history.max_depth]))
    return list(nodes)[: history.max_nodes]
