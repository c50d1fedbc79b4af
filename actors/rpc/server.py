"""The role's end of the channel."""

import pickle
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from outrider.actors.rpc import handshake
from outrider.actors.rpc.codec import RemoteFailure, encode
from outrider.actors.rpc.framing import BUILDING, SERVING, FramedSocket

_HANDSHAKE_S = 60  # a caller that is importing torch may be slow to answer
_MAX_UNAUTHENTICATED = 64


class RpcServer:
    """One thread builds the role and runs every call. Each connection has another, for its handshake and heartbeats."""

    def __init__(self, host: str, key: bytes, frozen_s: float) -> None:
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self._key = key
        self._beat_s = min(1, frozen_s / 5)
        self._state = BUILDING
        self._selector = selectors.DefaultSelector()  # epoll and kqueue take new sockets while another thread waits
        self._wires: set[FramedSocket] = set()
        self._unauthenticated: deque[socket.socket] = deque()

    def serve(self, build: Callable[[], object]) -> None:
        """Never returns. If `build` raises, that is the reply to every call."""
        threading.Thread(target=self._accept, name="outrider-accept", daemon=True).start()
        try:
            role = build()
        except Exception as error:
            role = RemoteFailure.of(error)
        self._state = SERVING
        for wire in self._wires.copy():
            wire.send(SERVING)
        while True:
            for ready, _ in self._selector.select():
                wire = ready.data
                try:
                    for number, call in wire.receive():
                        wire.send(number, _answer(role, call))
                except OSError:
                    self._selector.unregister(ready.fileobj)
                    self._wires.remove(wire)
                    wire.close()

    def _accept(self) -> None:
        while True:
            try:
                peer, _ = self._listener.accept()
            except OSError:  # such as no descriptor to spare
                time.sleep(self._beat_s)
                continue
            self._unauthenticated.append(peer)
            if (
                len(self._unauthenticated) > _MAX_UNAUTHENTICATED
            ):  # the oldest goes, so that silent ones lock nobody out
                with suppress(OSError, IndexError):
                    self._unauthenticated.popleft().shutdown(socket.SHUT_RDWR)
            threading.Thread(target=self._attend, args=(peer,), name="outrider-caller", daemon=True).start()

    def _attend(self, peer: socket.socket) -> None:
        wire = FramedSocket()
        try:
            peer.settimeout(_HANDSHAKE_S)
            handshake.as_role(peer, self._key)
            wire.attach(peer)
        except OSError:
            peer.close()
            return
        finally:
            with suppress(ValueError):
                self._unauthenticated.remove(peer)
        self._wires.add(wire)
        self._selector.register(peer, selectors.EVENT_READ, wire)
        wire.run_writer(lambda: self._beat(wire), self._beat_s)

    def _beat(self, wire: FramedSocket) -> None:
        if not wire.is_backed_up:  # or beats would pile up for a caller that has stopped reading
            wire.send(self._state)


def _answer(role: Any, call: bytearray) -> bytes:
    if isinstance(role, RemoteFailure):
        return encode(role)
    try:
        method, args = pickle.loads(call)
        return encode(getattr(role, method)(*args))
    except Exception as error:
        return encode(RemoteFailure.of(error))
