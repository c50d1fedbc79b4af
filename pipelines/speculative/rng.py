"""Every random choice of a sampled draft and of its acceptance, so that a request repeats and a test can list them."""

from collections.abc import Iterable
from functools import reduce
from itertools import count

import numpy as np
from numpy.typing import NDArray

from outrider.platform.sampling.sampler import derive_key

FloatArray = NDArray[np.float64]
DRAFT, ACCEPT, RACE = range(3)  # independent streams


class KeyedRNG:
    def __init__(self, key: int, stream: int, path: Iterable[int] = ()) -> None:
        """`key` is the noise of the round's first position. A later one's could be used again by the next round."""
        key = reduce(derive_key, path, derive_key(key, stream))
        self._key, self._throws = derive_key(key, -1), count()  # no path leads there

    def uniform(self) -> float:
        """In [0, 1)."""
        return (derive_key(self._key, next(self._throws)) >> 11) * 2**-53

    def flip(self, chance: float) -> bool:
        return self.uniform() < chance

    def pick(self, weights: FloatArray) -> int:
        """An index, in proportion to its weight."""
        totals = weights.cumsum()
        return int(totals.searchsorted((1 - self.uniform()) * totals[-1]))
