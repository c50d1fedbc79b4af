"""A caller's end of the RPC connection to a worker."""

import itertools
import pickle
import threading
from concurrent import futures
from typing import Any
from weakref import WeakValueDictionary

from outrider.actors.handle import FailedFuture, Future, WorkerDiedError
from outrider.actors.rpc.codec import RemoteFailure, encode
from outrider.actors.rpc.framing import HEADER, HEARTBEAT, STARTING_HEARTBEAT, FramedSocket
from outrider.actors.rpc.handshake import Address, connect

STARTUP_TIMEOUT_S = 120  # of silence while the worker is built, since importing a large library holds the GIL
_TICK_S = 0.25
_LOCK_WAIT_S = 0.001  # between checks for a reply that another thread may have read
_UNREAD: Any = object()

_clients: WeakValueDictionary[bytes, "RpcClient"] = WeakValueDictionary()  # by the worker's key
_clients_lock = threading.Lock()


def open_client(
    name: str, key: bytes, timeout_s: float, location: Any, is_built: bool = False, failure: str | None = None
) -> "RpcClient":
    """This process's one client of a worker. Sharing the connection keeps the process's calls in order.

    `location` is the worker's address, or the actor to ask for that address. `timeout_s` is the heartbeat timeout.
    """
    with _clients_lock:
        client = _clients[key] = _clients.get(key) or RpcClient(name, key, timeout_s, location, is_built)
    if failure is not None:
        client.fail(failure)
    return client


class RpcClient:
    """The `Handle` of a worker in another process. It can be pickled, so that one worker calls another directly.

    The calling thread writes to the socket, and a thread that waits for a reply reads from it. A background thread
    connects, finishes large writes and discards the replies that no thread waits for.
    """

    def __init__(self, name: str, key: bytes, timeout_s: float, location: Any, is_built: bool) -> None:
        self.name, self.key, self.heartbeat_timeout_s, self.is_built = name, key, timeout_s, is_built
        self._location, self.address = location, futures.Future[Address]()
        if isinstance(location, tuple):
            self.address.set_result(location)
        elif location is not None:
            self.address = location.address.remote().future()
        self.failure: str | None = None
        self._connection = FramedSocket()
        self._numbers = itertools.count(1)
        self._pending: dict[int, _Reply] = {}
        self._bytes_received = 0
        self._silent_s = 0.0
        self._reading = threading.RLock()
        self._settled = threading.Event()  # set once the client has connected or failed
        threading.Thread(target=self._run_background, name=f"outrider-{name}", daemon=True).start()

    @property
    def traffic(self) -> int:
        return self._connection.bytes_sent + self._bytes_received

    def call(self, method: str, *args: Any) -> Future[Any]:
        reply = _Reply(self)
        if self.failure is None:
            try:
                message = encode((method, args))
            except Exception as error:
                return FailedFuture(error)
            self._pending[number := next(self._numbers)] = reply
            self._connection.send(number, message)
        return reply

    def __reduce__(self) -> tuple[Any, ...]:
        location = self._location
        if self.failure is not None:
            location = None  # Ray may have shut down, and an actor could then not be unpickled
        elif self.address.done() and not self.address.exception():
            location = self.address.result()
        return open_client, (self.name, self.key, self.heartbeat_timeout_s, location, self.is_built, self.failure)

    def fail(self, reason: str) -> None:
        """Fails all unanswered and later calls. `reason` follows the worker's name in the error. The first is kept."""
        self.failure = self.failure or reason
        self._pending.clear()
        self._connection.close()
        self._settled.set()

    def wait_for(self, reply: "_Reply") -> bytearray:
        while reply.message is None:
            if self.failure is not None:
                raise WorkerDiedError(self.name, f"The {self.name}{self.failure}")
            self._read_replies(reply)
        return reply.message

    def _read_replies(self, reply: "_Reply | None") -> None:
        """Reads replies for all threads, for up to one tick. Without a `reply` to wait for, it does not block."""
        try:
            if not self._reading.acquire(timeout=_LOCK_WAIT_S):
                return
            if reply is None:
                while self.failure is None and self._connection.wait(0):
                    self._read()
            elif reply.message is None:
                self._wait_and_read()
        finally:
            # A Ctrl-C between a check of the lock and its release would leave the lock held.
            try:  # noqa: SIM105
                self._reading.release()
            except RuntimeError:
                pass

    def _wait_and_read(self) -> None:
        if not self._settled.is_set():
            if self._settled.wait(_TICK_S):
                return
        elif self._connection.wait(_TICK_S):
            self._read()
            return
        self._silent_s += _TICK_S  # not read from the clock, since this process may have been suspended
        if self._silent_s >= self._timeout_s:
            self._fail_on_timeout()

    def _read(self) -> None:
        self._silent_s = 0
        try:
            for number, message in self._connection.receive():
                self.is_built |= number != STARTING_HEARTBEAT
                if number > HEARTBEAT:
                    self._bytes_received += HEADER.size + len(message)
                    if reply := self._pending.get(number):
                        reply.message = message
                        self._pending.pop(number, None)  # last, so that a Ctrl-C cannot lose the reply
        except OSError:
            self.fail("'s process died: it crashed, was killed or ran out of memory.")

    @property
    def _timeout_s(self) -> float:
        return self.heartbeat_timeout_s if self.is_built else max(self.heartbeat_timeout_s, STARTUP_TIMEOUT_S)

    def _fail_on_timeout(self) -> None:
        state = "is frozen or cut off" if self.is_built else "did not start"
        self.fail(f" {state}: it has sent nothing for {self._timeout_s:g} s.")

    def _run_background(self) -> None:
        while self.failure is None and not futures.wait([self.address], _TICK_S).done:
            pass
        if self.failure is not None:
            return
        if error := self.address.exception():
            cause = str(error).strip().rpartition("\n")[2]  # Ray puts the cause on the last line
            self.fail(f"'s process died as it started: {cause}")
            return
        host, port = self.address.result()
        try:
            self._connection.attach(connect((host, port), self.key, self._timeout_s))
        except TimeoutError:
            self._fail_on_timeout()
        except OSError as error:
            self.fail(f"'s process died, or cannot be reached at {host}:{port}: {error.strerror or error}.")
        else:
            self._settled.set()
            self._connection.run_writer(lambda: self._read_replies(None), _TICK_S)


class _Reply:
    """The future of one call."""

    __slots__ = ("_client", "_value", "message")

    def __init__(self, client: RpcClient) -> None:
        self._client, self._value = client, _UNREAD
        self.message: bytearray | None = None

    def result(self) -> Any:
        if self._value is _UNREAD:
            self._value = pickle.loads(self._client.wait_for(self))
        if isinstance(self._value, RemoteFailure):
            self._value.reraise()
        return self._value
