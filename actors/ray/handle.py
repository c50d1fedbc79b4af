"""A handle to a role on a Ray actor, which fails as a local one does."""

import threading
from concurrent import futures
from typing import Any
from weakref import WeakValueDictionary

from outrider.actors.handle import Future
from outrider.actors.rpc.client import Address, RpcClient

# By key. Copies of a handle in one process share a connection, which keeps their calls in order.
_links: WeakValueDictionary[bytes, RpcClient] = WeakValueDictionary()
_lock = threading.Lock()


class RayHandle:
    """Can be pickled, so that one role calls another without passing through the driver."""

    def __init__(
        self, name: str, key: bytes, frozen_s: float, where: Any, built: bool = False, loss: str | None = None
    ) -> None:
        """`where` is the role's address, or the actor to ask for it."""
        self._where = where
        with _lock:
            self.client = _links[key] = _links.get(key) or RpcClient(name, key, frozen_s, _locate(where), built)
        if loss is not None:
            self.client.fail(loss)

    @property
    def traffic(self) -> int:
        return self.client.traffic

    def call(self, method: str, *args: Any) -> Future[Any]:
        return self.client.call(method, args)

    def __reduce__(self) -> tuple[Any, ...]:
        link, where = self.client, self._where
        if link.failure is not None:
            where = None  # Ray may have gone too
        elif link.address.done() and not link.address.exception():
            where = link.address.result()
        return type(self), (link.name, link.key, link.heartbeat_timeout_s, where, link.is_built, link.failure)


def _locate(where: Any) -> "futures.Future[Address]":
    if hasattr(where, "address"):
        return where.address.remote().future()
    address: futures.Future[Address] = futures.Future()
    if where is not None:
        address.set_result(where)
    return address
