"""The KV cache's bookkeeping: which slot holds which token of whom. The tensors belong to the back end."""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from outrider.platform.core.segments import Int32Array

_Key = int | tuple[int, bytes]  # a token, with its block's hash if it starts a block
_Link = tuple[int | str, _Key]  # (the slot before, or the kind of mask at a sequence's start; the token's key)


class KVCacheFull(Exception):
    """Raised before anything changes, so the caller can make room and ask again."""


class KVSlotAllocator:
    """One slot for each token, with reference counts. Sealed slots outlive their holders, as reusable prefixes.

    A holder lets go of its last slot first, so prefixes are evicted from their ends. A fork can still keep a sealed
    slot alive after the one before it has gone. So a link is stored under a serial number that is never used again,
    and whatever fills that slot next inherits no successors.
    """

    def __init__(self, capacity: int) -> None:
        self.num_slots = capacity
        self._holders: Counter[int] = Counter()
        self._untouched = 0  # slots from here on were never used, and cost no memory yet
        self._free: list[int] = []  # a heap, so that a sequence's slots tend to lie together
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._sealed: dict[_Link, int] = {}
        self._links: dict[int, _Link] = {}
        self._serials: dict[int, int] = {}
        self._new_serials = itertools.count()

    @property
    def num_free(self) -> int:
        return self.num_slots - len(self._holders)

    def allocate(self, count: int) -> list[int]:
        if count > self.num_free:
            raise KVCacheFull
        slots = [self._take_one() for _ in range(count)]
        self._holders.update(slots)
        return slots

    def _take_one(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        if self._untouched < self.num_slots:
            self._untouched += 1
            return self._untouched - 1
        slot, _ = self._idle.popitem(last=False)
        del self._sealed[self._links.pop(slot)], self._serials[slot]
        return slot

    def retain(self, slot: int) -> None:
        self._holders[slot] += 1
        self._idle.pop(slot, None)

    def free(self, slots: Sequence[int]) -> None:
        for slot in reversed(slots):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                del self._holders[slot]
                if slot in self._links:
                    self._idle[slot] = None
                else:
                    heapq.heappush(self._free, slot)

    def lookup(self, link: _Link) -> int | None:
        return self._sealed.get(self._stored(link))

    def cache_slot(self, link: _Link, slot: int) -> int:
        """Makes a held slot findable. If its twin already is, the holder gets that one instead."""
        link = self._stored(link)
        twin = self._sealed.setdefault(link, slot)
        if twin != slot:
            self.retain(twin)
            self.free([slot])
        elif slot not in self._links:
            self._links[slot], self._serials[slot] = link, next(self._new_serials)
        elif self._links[slot] != link:  # a fork sealed it, after a slot that has since been evicted
            del self._sealed[self._links[slot]]
            self._links[slot] = link
        return twin

    def _stored(self, link: _Link) -> _Link:
        before, token = link
        return link if isinstance(before, str) else (self._serials[before], token)


class SequenceKV:
    """One sequence's slots: those of its settled tokens, in order, and those reserved for rows still on trial."""

    def __init__(
        self, table: KVSlotAllocator, kind: str = "causal", block_hashes: Mapping[int, bytes] | None = None
    ) -> None:
        """With `block_hashes`, by first position, each block is shared only with spans that have all of it."""
        self._table, self.block_hashes = table, block_hashes or {}
        self._kind = kind  # a prefix is reused only under the kind of mask that computed it
        self._sealed = 0
        self._reserved: list[int] = []
        self.slots: Int32Array = np.empty(0, np.int32)

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def num_held(self) -> int:
        return len(self.slots) + len(self._reserved)

    def reuse_prefix(self, tokens: Sequence[int]) -> None:
        """Starts an empty span with the longest sealed prefix of `tokens`."""
        found: list[int] = []
        for position, token in enumerate(tokens):
            slot = self._table.lookup((found[-1] if found else self._kind, self._key(position, token)))
            if slot is None:
                break
            self._table.retain(slot)
            found.append(slot)
        self.slots, self._sealed = np.array(found, np.int32), len(found)

    def allocate(self, count: int) -> Int32Array:
        slots = self._table.allocate(count)
        self._reserved += slots
        return np.array(slots, np.int32)

    def keep(self, slots: Sequence[int] | Int32Array, on_trial: Iterable[int] = ()) -> None:
        """Appends these reserved slots, and gives back the other reserved ones unless they are still `on_trial`."""
        kept, still = np.asarray(slots, np.int32), list(on_trial)
        self._table.free(list(set(self._reserved).difference(kept.tolist(), still)))
        self._reserved = still
        self.slots = np.concatenate((self.slots, kept))

    def truncate(self, length: int) -> None:
        """Gives back every reserved slot, and every settled one from position `length` on."""
        self.keep(())
        self._table.free(self.slots[length:].tolist())
        self.slots, self._sealed = self.slots[:length], min(self._sealed, length)

    def fork(self) -> "SequenceKV":
        """A span that shares the settled slots, which neither may overwrite from now on."""
        twin = SequenceKV(self._table, self._kind, self.block_hashes)
        twin.slots, twin._sealed = self.slots, self._sealed
        for slot in self.slots.tolist():
            self._table.retain(slot)
        return twin

    def cache_prefix(self, tokens: Sequence[int]) -> None:
        """Declares that the settled slots hold the start of `tokens` for good, so that others may reuse them."""
        slots = self.slots.copy()
        for position in range(self._sealed, min(len(slots), len(tokens))):
            before = int(slots[position - 1]) if position else self._kind
            slots[position] = self._table.cache_slot(
                (before, self._key(position, tokens[position])), int(slots[position])
            )
            self._sealed = position + 1
        self.slots = slots

    def _key(self, position: int, token: int) -> _Key:
        return (token, self.block_hashes[position]) if position in self.block_hashes else token
