"""The memory that the C kernels read and write. C holds only addresses, so Python objects must keep it alive."""

import copy
import mmap
import sys
from collections import Counter
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor

from outrider.platform.backends.cpu.bindings import load_library
from outrider.platform.backends.cpu.numa import nodes_to_interleave

# Linux merges neighbouring mappings, and refuses to fork once a reserved one is larger than memory, even if it is
# untouched. Ray could then not start beside several decoders. Python has no name for this flag before 3.13.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_PADDING = 32  # floats: the most that a kernel reads beyond the end of a vector

T = TypeVar("T")


def mmap_zeros(size: int) -> Tensor:
    """Zero bytes that cost no memory until they are written, on huge pages where the system offers them."""
    memory = mmap.mmap(-1, max(size, 4), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)[:size]


class WeightArena:
    """Hands out consecutive memory from large blocks, so that a pass reads its weights as one stream."""

    _BLOCK = 256 << 20

    def __init__(self, threads: int) -> None:
        self._rest, self._nodes = torch.empty(0, dtype=torch.uint8), nodes_to_interleave(threads)

    def take(self, size: int) -> Tensor:
        if size > len(self._rest):
            self._rest = mmap_zeros(max(size, self._BLOCK))
            if self._nodes:
                load_library().interleave(self._rest.data_ptr(), len(self._rest), self._nodes)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


class OpMemory:
    """What one operation's struct points to, and what the operation asks of a pass."""

    def __init__(self, arena: WeightArena) -> None:
        self.arena = arena
        self.bytes_read = 0  # of constants, in a pass of one row
        self.workspace = 0  # floats of `Pass.workspace` for each row of a pass
        self.formats: Counter[str] = Counter()  # the bytes of the operation's matrices, by the name of their format
        self.widened: set[str] = set()  # the types of its quantised matrices that have no kernel
        self._kept: list[object] = []

    def copy(self) -> "OpMemory":
        """A copy that keeps the same objects alive, and can keep more."""
        other = copy.copy(self)
        other._kept = list(self._kept)
        return other

    def keep(self, value: T) -> T:
        self._kept.append(value)
        return value

    def floats(self, values: Tensor | None) -> int | None:
        """The address of a flat, padded float32 copy."""
        if values is None:
            return None
        padding = torch.zeros(-values.numel() % _PADDING, dtype=torch.float32)
        padded = self.keep(torch.cat((values.float().flatten(), padding)))
        self.bytes_read += padded.nbytes
        return padded.data_ptr()


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
