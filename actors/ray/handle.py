"""The handle of a worker that runs on a Ray actor."""

import threading
from concurrent import futures
from typing import Any
from weakref import WeakValueDictionary

from outrider.actors.handle import Future
from outrider.actors.rpc.client import RpcClient
from outrider.actors.rpc.handshake import Address

# By the worker's key. Copies of a handle in one process share a connection, which keeps their calls in order.
_clients: WeakValueDictionary[bytes, RpcClient] = WeakValueDictionary()
_lock = threading.Lock()


class RayHandle:
    """Calls a worker over RPC. The handle can be pickled, so that one worker calls another without the driver."""

    def __init__(
        self, name: str, key: bytes, timeout_s: float, address: Any, is_built: bool = False, failure: str | None = None
    ) -> None:
        """`address` is the worker's own, or the actor to ask for it. `timeout_s` is the heartbeat timeout."""
        self._address = address
        with _lock:
            client = _clients.get(key) or RpcClient(name, key, timeout_s, _as_future(address), is_built)
            self.client = _clients[key] = client
        if failure is not None:
            self.client.fail(failure)

    @property
    def traffic(self) -> int:
        return self.client.traffic

    def call(self, method: str, *args: Any) -> Future[Any]:
        return self.client.call(method, args)

    def __reduce__(self) -> tuple[Any, ...]:
        client, address = self.client, self._address
        if client.failure is not None:
            address = None  # Ray may have shut down, and an actor could not be unpickled
        elif client.address.done() and not client.address.exception():
            address = client.address.result()
        arguments = client.name, client.key, client.heartbeat_timeout_s, address, client.is_built, client.failure
        return type(self), arguments


def _as_future(address: Any) -> "futures.Future[Address]":
    if hasattr(address, "address"):
        return address.address.remote().future()
    future: futures.Future[Address] = futures.Future()
    if address is not None:
        future.set_result(address)
    return future
