"""A token buffer that finds earlier occurrences of a suffix. Lists of occurrences replace a suffix trie."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.intp]
SEPARATOR = -1  # separates documents, and matches no token


class TokenCorpus:
    """Documents in one growing array. Positions in it count from 1."""

    def __init__(self) -> None:
        self._buffer = np.full(64, SEPARATOR, np.int32)  # a separator comes before and after the text
        self.size = 0
        self._num_committed = 0

    def extend(self, tokens: Sequence[int]) -> None:
        end = 1 + self.size + len(tokens)
        if end >= len(self._buffer):
            self._buffer = np.concatenate((self._buffer, np.full(end, SEPARATOR, np.int32)))
        self._buffer[1 + self.size : end] = tokens
        self.size = end - 1

    def sync(self, tokens: list[int], num_assumed: int = 0) -> None:
        """Catches up with a text that only grows. The next call removes the last `num_assumed` tokens again."""
        self._buffer[1 + self._num_committed : 1 + self.size] = SEPARATOR
        self.size = self._num_committed
        self.extend(tokens[self.size :])
        self._num_committed = self.size - num_assumed

    def drop_oldest(self, limit: int) -> None:
        """Drops whole documents from the front until at most `limit` tokens are left."""
        if self.size > limit:
            excess = self.size - limit
            cut = excess + int(np.argmax(self._buffer[excess:] == SEPARATOR))
            self._buffer, self.size = self._buffer[cut:], max(0, self.size - cut)

    def matches(self, suffix: Sequence[int]) -> list[Positions]:
        """Entry n holds the positions after each occurrence of the last n + 1 tokens, up to the longest match."""
        text = self._buffer[: self.size + 2]
        positions = np.flatnonzero(text == suffix[-1]) + 1
        positions = positions[text[positions] != SEPARATOR]  # this also keeps the suffix from matching itself
        found: list[Positions] = []
        while len(positions):
            found.append(positions)
            if len(found) == len(suffix):
                break
            positions = positions[text[positions - len(found) - 1] == suffix[-len(found) - 1]]
        return found

    def successors(self, positions: Positions) -> dict[int, Positions]:
        """Groups the positions by token, commonest and then latest first. Each position is advanced by one."""
        groups: dict[int, list[int]] = {}
        for position, token in zip(positions.tolist(), self._buffer[positions].tolist(), strict=True):
            if token != SEPARATOR:
                groups.setdefault(token, []).append(position + 1)
        ranked = sorted(groups.items(), key=lambda group: (-len(group[1]), -group[1][-1]))
        return {token: np.array(after) for token, after in ranked}

    def read(self, position: int, count: int) -> list[int]:
        return self._buffer[position : min(position + count, self.size + 1)].tolist()
