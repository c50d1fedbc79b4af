"""The target's hidden states, stored by KV slot, so that a drafter that reads them can use a cached prefix too."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

MAX_HIDDEN_STATE_BYTES = 4 << 30  # of host memory: about 87,000 tokens for EAGLE-3 on a target of width 4,096

Rows = NDArray[np.float32]


class HiddenStateCache:
    """For each layer and slot, that layer's input for the token in the slot.

    The slot allocator drops a slot's rows when the slot stops holding its token. So rows are shared exactly as the
    slots are, and never between tenants.
    """

    def __init__(self) -> None:
        self.num_bytes = 0
        self.layers: dict[int, dict[int, Rows]] = defaultdict(dict)

    @cached_property
    def max_bytes(self) -> int:
        """The fixed limit, or an eighth of the machine's or the container's memory if that is less."""
        from outrider.platform.profiling import machine  # imports torch, which listing the methods does not need

        return min(MAX_HIDDEN_STATE_BYTES, machine.memory_bytes("cpu") // 8)

    def store(self, layer: int, slots: Iterable[int], rows: Rows) -> None:
        """Copies rows, in order, for as long as they fit. A slot that has a row keeps it."""
        stored = self.layers[layer]
        for slot, row in zip(slots, rows, strict=False):
            if slot not in stored and self.num_bytes + row.nbytes <= self.max_bytes:
                stored[slot] = row.copy()  # a view would keep the whole pass's output alive
                self.num_bytes += row.nbytes

    def move(self, source: int, target: int) -> None:
        """Hands the rows of `source` to a slot that holds the same prefix, where that slot has none."""
        for stored in self.layers.values():
            if source in stored and target not in stored:
                stored[target] = stored.pop(source)

    def drop(self, slot: int) -> None:
        for stored in self.layers.values():
            if slot in stored:
                self.num_bytes -= stored.pop(slot).nbytes
