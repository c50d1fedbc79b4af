"""Suffix automata, which find the longest suffix of one text in another at constant amortised cost for each token.

A state stands for the substrings that end at the same positions. Its link is the state of their next shorter suffix.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import NamedTuple

import numpy as np

from outrider.pipelines.speculative.retrieval.corpus import SEPARATOR
from outrider.platform.core.segments import Int32Array


class SuffixMatch(NamedTuple):
    """A matched suffix: its state in the automaton, and its length in tokens."""

    state: int = 0
    length: int = 0


class SuffixAutomaton:
    """The suffix automaton of a text, built online as the text grows."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._edges: list[dict[int, int]] = [{}]
        self._links, self._lengths = [-1], [0]
        self._ends = [0]  # the position after each state's earliest occurrence
        self._last = 0

    def extend(self, tokens: Iterable[int]) -> None:
        edges, links, lengths = self._edges, self._links, self._lengths
        for token in tokens:
            self.tokens.append(token)
            state, new = self._last, self._add({}, 0, len(self.tokens), len(self.tokens))
            self._last = new
            while state >= 0 and (known := edges[state].setdefault(token, new)) == new:
                state = links[state]
            if state < 0:
                continue
            if lengths[known] == lengths[state] + 1:
                links[new] = known
                continue
            clone = self._add(dict(edges[known]), links[known], lengths[state] + 1, self._ends[known])
            links[known] = links[new] = clone
            while state >= 0 and edges[state][token] == known:
                edges[state][token], state = clone, links[state]

    def longest_repeat(self) -> SuffixMatch:
        """Returns the longest suffix of the text that also occurs earlier in it."""
        state = max(self._links[self._last], 0)
        return SuffixMatch(state, self._lengths[state])

    def continuation(self, state: int, count: int) -> list[int]:
        """Returns up to `count` tokens that follow the state's earliest occurrence."""
        return self.tokens[self._ends[state] : self._ends[state] + count] if state else []

    def state_with_continuation(self, state: int, count: int) -> int:
        """Shortens the match until `count` tokens follow its earliest occurrence, or it can get no shorter."""
        while self._ends[state] + count > len(self.tokens) and self._links[state] > 0:
            state = self._links[state]
        return state

    def freeze(self) -> "CorpusIndex":
        lengths, ends = np.array(self._lengths, np.int32), np.array(self._ends, np.int32)
        counts = (lengths == ends).astype(int).tolist()  # the state of each prefix of the text starts at 1
        for state in np.argsort(-lengths)[:-1].tolist():
            counts[self._links[state]] += counts[state]
        degrees = np.fromiter(map(len, self._edges), np.int32)
        labels = np.fromiter(chain.from_iterable(self._edges), np.int32)
        targets = np.fromiter(chain.from_iterable(map(dict.values, self._edges)), np.int32)
        order = np.lexsort((labels, np.repeat(np.arange(len(degrees), dtype=np.int32), degrees)))
        tokens, links, occurrences = (np.array(values, np.int32) for values in (self.tokens, self._links, counts))
        starts = np.cumsum(np.insert(degrees, 0, 0), dtype=np.int32)
        return CorpusIndex(tokens, links, lengths, ends, occurrences, starts, labels[order], targets[order])

    def _add(self, edges: dict[int, int], link: int, length: int, end: int) -> int:
        self._edges.append(edges)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._ends) - 1


@dataclass(frozen=True, eq=False)
class CorpusIndex:
    """A read-only suffix automaton in flat arrays, of documents that each end in `SEPARATOR`."""

    tokens: Int32Array
    links: Int32Array
    lengths: Int32Array
    ends: Int32Array
    counts: Int32Array  # how often each state occurs
    starts: Int32Array  # the edges of state s are `starts[s]` up to `starts[s + 1]`, sorted by label
    labels: Int32Array
    targets: Int32Array

    def advance(self, match: SuffixMatch, tokens: Sequence[int]) -> SuffixMatch:
        """Given the longest match of a text's suffix in the corpus, returns the longest after `tokens` are appended."""
        state, length = match
        for token in tokens:
            while not (after := self._step(state, token)) and state:
                state = int(self.links[state])
                length = int(self.lengths[state])
            state, length = after, length + 1 if after else 0
        return SuffixMatch(state, length)

    def continuation(self, state: int, count: int) -> list[int]:
        """Returns up to `count` tokens that follow the state's earliest occurrence, within its document."""
        following = self.tokens[self.ends[state] :][:count].tolist() if state else []
        return list(takewhile(lambda token: token != SEPARATOR, following))

    def successors(self, state: int, count: int) -> list[tuple[int, float, int]]:
        """Returns the commonest tokens after the state, each with its relative frequency and its next state."""
        edges = slice(self.starts[state], self.starts[state + 1])
        labels, targets = self.labels[edges], self.targets[edges]
        shares = self.counts[targets] / self.counts[state]
        ranked = np.argsort(-shares, kind="stable")
        best = ranked[labels[ranked] != SEPARATOR][:count]
        return list(zip(labels[best].tolist(), shares[best].tolist(), targets[best].tolist(), strict=True))

    def is_valid(self) -> bool:
        """Whether every walk along links or edges ends, and stays within the arrays."""
        states, edges = self.links.size, self.labels.size
        sizes = [array.size for array in (self.lengths, self.ends, self.counts, self.starts, self.targets)]
        return (
            all(array.ndim == 1 and array.dtype == np.int32 and array.size for array in vars(self).values())
            and sizes == [states, states, states, states + 1, edges]
            and _within(self.links[1:], 0, states - 1)
            and bool((self.lengths[self.links[1:]] < self.lengths[1:]).all())
            and _within(self.counts, 1, self.tokens.size + 1)
            and _within(self.ends, 0, self.tokens.size)
            and _within(self.starts, 0, edges)
            and _within(self.targets, 1, states - 1)
            and min(self.tokens.min(), self.labels.min()) >= SEPARATOR
        )

    def _step(self, state: int, token: int) -> int:
        """Returns the state that the token's edge leads to, or 0 if there is no such edge."""
        start, stop = self.starts[state : state + 2].tolist()
        edge = start + int(self.labels[start:stop].searchsorted(np.int32(token)))
        return int(self.targets[edge]) if edge < stop and self.labels[edge] == token else 0


def _within(values: Int32Array, low: int, high: int) -> bool:
    return bool(((low <= values) & (values <= high)).all())
