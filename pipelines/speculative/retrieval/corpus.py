"""Finds where the end of a text has occurred before. The occurrences stand in for the nodes of a suffix trie."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.intp]
SEPARATOR = -1  # separates documents, and matches no token


class TokenCorpus:
    def __init__(self) -> None:
        self._buffer = np.full(64, SEPARATOR, np.int32)  # a gap before the text, and at least one after it
        self.size = 0
        self._settled = 0

    def extend(self, tokens: Sequence[int]) -> None:
        end = 1 + self.size + len(tokens)
        if end >= len(self._buffer):
            self._buffer = np.concatenate((self._buffer, np.full(end, SEPARATOR, np.int32)))
        self._buffer[1 + self.size : end] = tokens
        self.size = end - 1

    def sync(self, tokens: list[int], supposed: int = 0) -> None:
        """Catches up with a text that only grows, but for its last `supposed` tokens, which the next call withdraws."""
        self._buffer[1 + self._settled : 1 + self.size] = SEPARATOR
        self.size = self._settled
        self.extend(tokens[self.size :])
        self._settled = self.size - supposed

    def drop_oldest(self, limit: int) -> None:
        """Drops whole documents from the front until at most `limit` tokens are left."""
        if self.size > limit:
            excess = self.size - limit
            cut = excess + int(np.argmax(self._buffer[excess:] == SEPARATOR))
            self._buffer, self.size = self._buffer[cut:], max(0, self.size - cut)

    def matches(self, suffix: Sequence[int]) -> list[Positions]:
        """Entry n holds the places that follow an occurrence of the last n + 1 tokens. It ends at the longest match."""
        text = self._buffer[: self.size + 2]
        places = np.flatnonzero(text == suffix[-1]) + 1
        places = places[text[places] != SEPARATOR]  # which also keeps a suffix from matching itself
        found: list[Positions] = []
        while len(places):
            found.append(places)
            if len(found) == len(suffix):
                break
            places = places[text[places - len(found) - 1] == suffix[-len(found) - 1]]
        return found

    def successors(self, places: Positions) -> dict[int, Positions]:
        """The tokens at these places, commonest first and then latest first, each with the places after it."""
        groups: dict[int, list[int]] = {}
        for place, token in zip(places.tolist(), self._buffer[places].tolist(), strict=True):
            if token != SEPARATOR:
                groups.setdefault(token, []).append(place + 1)
        ranked = sorted(groups.items(), key=lambda group: (-len(group[1]), -group[1][-1]))
        return {token: np.array(after) for token, after in ranked}

    def read(self, place: int, count: int) -> list[int]:
        return self._buffer[place : min(place + count, self.size + 1)].tolist()
