"""Keeps what a drafter learns across requests apart by tenant, which is the request's `cache_salt`.

Otherwise one tenant's text could show in the speed of another tenant's requests.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from outrider.pipelines.speculative.drafter import History
from outrider.platform.kv_cache.isolation import is_single_use

T = TypeVar("T")
MAX_TENANTS = 64


@dataclass
class _RequestState(Generic[T]):
    """One request's value, wrapped so that it can be referred to weakly whatever its type."""

    value: T


class PerTenant(Generic[T]):
    """A value for each `cache_salt`, indexed by `History`. The least recently used is evicted, which costs only speed.

    A single-use salt, which the server makes for a request with no tenant, evicts nothing. Its value lasts as long as
    that request's sequences.
    """

    def __init__(self, make: Callable[[], T], *, holds_text: bool = True) -> None:
        """If the values hold no text, all the requests that have no tenant share one value."""
        self._make, self._holds_text, self._by_tenant = make, holds_text, OrderedDict[str | None, T]()
        self._by_request = WeakValueDictionary[str | None, _RequestState[T]]()
        self._by_sequence = WeakKeyDictionary[History, _RequestState[T]]()

    def __getitem__(self, history: History) -> T:
        salt = history.sampler.params.cache_salt
        if not is_single_use(salt):
            return self._of_tenant(salt)
        if not self._holds_text:
            return self._of_tenant(None)
        if history not in self._by_sequence:
            state = self._by_request.get(salt) or _RequestState(self._make())
            self._by_request[salt] = self._by_sequence[history] = state
        return self._by_sequence[history].value

    def _of_tenant(self, salt: str | None) -> T:
        if salt not in self._by_tenant:
            self._by_tenant[salt] = self._make()
            if len(self._by_tenant) > MAX_TENANTS:
                self._by_tenant.popitem(last=False)
        self._by_tenant.move_to_end(salt)
        return self._by_tenant[salt]
