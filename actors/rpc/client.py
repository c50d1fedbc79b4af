"""The caller's end of the channel."""

import itertools
import pickle
import socket
import threading
from concurrent import futures
from typing import Any

from outrider.actors.handle import FailedFuture, Future, WorkerDiedError
from outrider.actors.rpc import handshake
from outrider.actors.rpc.codec import RemoteFailure, encode
from outrider.actors.rpc.framing import BUILDING, HEADER, SERVING, FramedSocket

Address = tuple[str, int]

STARTUP_TIMEOUT_S = 120  # the silence allowed until the role is built: loading a large library stops every thread
_TICK_S = 0.25
_TURN_S = 0.001  # between looks at a reply that another thread may have read
_UNREAD: Any = object()


class RpcClient:
    """One process's connection to one role.

    Whoever calls writes to the socket, and whoever waits reads it. A side thread connects, finishes large writes
    and clears away the replies that nobody waits for.
    """

    def __init__(self, name: str, key: bytes, frozen_s: float, address: "futures.Future[Address]", built: bool) -> None:
        self.name, self.key, self.heartbeat_timeout_s, self.address, self.is_built = name, key, frozen_s, address, built
        self.failure: str | None = None
        self._wire = FramedSocket()
        self._numbers = itertools.count(1)
        self._awaited: dict[int, _Reply] = {}
        self._received = 0
        self._silent_s = 0.0
        self._reading = threading.RLock()
        self._settled = threading.Event()  # connected, or lost
        threading.Thread(target=self._attend, name=f"outrider-{name}", daemon=True).start()

    @property
    def traffic(self) -> int:
        return self._wire.bytes_sent + self._received

    def call(self, method: str, args: tuple[Any, ...]) -> Future[Any]:
        reply = _Reply(self)
        if self.failure is None:
            try:
                message = encode((method, args))
            except Exception as error:
                return FailedFuture(error)
            self._awaited[number := next(self._numbers)] = reply
            self._wire.send(number, message)
        return reply

    def fail(self, how: str) -> None:
        """Fail every unanswered call, now and from now on. `how` follows the role's name, and the first one stands."""
        self.failure = self.failure or how
        self._awaited.clear()
        self._wire.close()
        self._settled.set()

    def wait_for(self, reply: "_Reply") -> bytearray:
        while reply.message is None:
            if self.failure is not None:
                raise WorkerDiedError(self.name, f"The {self.name}{self.failure}")
            self._take_turn(reply)
        return reply.message

    def _take_turn(self, reply: "_Reply | None") -> None:
        """Read for a tick on behalf of every thread. With no `reply` to wait for, take only what has come."""
        try:
            if not self._reading.acquire(timeout=_TURN_S):
                return
            if reply is None:
                while self.failure is None and self._wire.wait(0):
                    self._read()
            elif reply.message is None:
                self._listen()
        finally:
            # Asking first whether it is held would give a Ctrl-C the chance to leave it so.
            try:  # noqa: SIM105
                self._reading.release()
            except RuntimeError:
                pass

    def _listen(self) -> None:
        if not self._settled.is_set():
            if self._settled.wait(_TICK_S):
                return
        elif self._wire.wait(_TICK_S):
            self._read()
            return
        self._silent_s += _TICK_S  # not by the clock, or suspending this process would count against the role
        if self._silent_s >= self._limit_s:
            self._lose_to_silence()

    def _read(self) -> None:
        self._silent_s = 0
        try:
            for number, message in self._wire.receive():
                self.is_built |= number != BUILDING
                if number > SERVING:
                    self._received += HEADER.size + len(message)
                    if reply := self._awaited.get(number):
                        reply.message = message
                        self._awaited.pop(number, None)  # last, so that a Ctrl-C cannot lose the reply
        except OSError:
            self.fail("'s process died: it crashed, was killed or ran out of memory.")

    @property
    def _limit_s(self) -> float:
        return self.heartbeat_timeout_s if self.is_built else max(self.heartbeat_timeout_s, STARTUP_TIMEOUT_S)

    def _lose_to_silence(self) -> None:
        state = "is frozen or cut off" if self.is_built else "did not start"
        self.fail(f" {state}: it has sent nothing for {self._limit_s:g} s.")

    def _attend(self) -> None:
        while self.failure is None and not futures.wait([self.address], _TICK_S).done:
            pass
        if self.failure is not None:
            return
        if error := self.address.exception():
            cause = str(error).strip().rpartition("\n")[2]  # Ray puts it last
            self.fail(f"'s process died as it started: {cause}")
        elif self._connect(*self.address.result()):
            self._settled.set()
            self._wire.run_writer(lambda: self._take_turn(None), _TICK_S)

    def _connect(self, host: str, port: int) -> bool:
        peer = None
        try:
            peer = socket.create_connection((host, port), self._limit_s)
            handshake.as_caller(peer, self.key)
            self._wire.attach(peer)
            return True
        except TimeoutError:
            self._lose_to_silence()
        except OSError as error:
            self.fail(f"'s process died, or cannot be reached at {host}:{port}: {error.strerror or error}.")
        if peer:
            peer.close()
        return False


class _Reply:
    __slots__ = ("_link", "_value", "message")

    def __init__(self, link: RpcClient) -> None:
        self._link, self._value = link, _UNREAD
        self.message: bytearray | None = None

    def result(self) -> Any:
        if self._value is _UNREAD:
            self._value = pickle.loads(self._link.wait_for(self))
        if isinstance(self._value, RemoteFailure):
            self._value.reraise()
        return self._value
