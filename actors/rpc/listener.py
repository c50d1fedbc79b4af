"""The listening socket of an RPC server, whether the server runs on threads or on an event loop."""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from outrider.actors.rpc import handshake

_HANDSHAKE_TIMEOUT_S = 60  # a client that is importing torch may be slow to answer
_MAX_UNAUTHENTICATED = 64
_ACCEPT_RETRY_S = 1


class RpcListener:
    """Listens on a free port, and passes on each connection whose client proves that it holds the key."""

    def __init__(self, host: str, key: bytes, on_connection: Callable[[socket.socket], object]) -> None:
        """`on_connection` runs on a new thread for each connection, and may keep that thread."""
        self._socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address: handshake.Address = self._socket.getsockname()[:2]
        self._key, self._on_connection, self._is_closed = key, on_connection, False
        self._unauthenticated: deque[socket.socket] = deque()
        threading.Thread(target=self._accept, name="outrider-accept", daemon=True).start()

    def close(self) -> None:
        """Stops listening and ends unfinished handshakes. Connections that have been passed on stay open."""
        self._is_closed = True
        for each in (self._socket, *self._unauthenticated):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits on the socket
        self._socket.close()

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                peer, _ = self._socket.accept()
            except OSError:  # the listener has been closed, or the process is out of file descriptors
                time.sleep(0 if self._is_closed else _ACCEPT_RETRY_S)
                continue
            self._unauthenticated.append(peer)
            # The oldest unfinished handshake is dropped, so that silent clients cannot lock others out.
            if len(self._unauthenticated) > _MAX_UNAUTHENTICATED:
                with suppress(OSError, IndexError):
                    self._unauthenticated.popleft().shutdown(socket.SHUT_RDWR)
            threading.Thread(target=self._authenticate, args=(peer,), name="outrider-connection", daemon=True).start()

    def _authenticate(self, peer: socket.socket) -> None:
        try:
            peer.settimeout(_HANDSHAKE_TIMEOUT_S)
            handshake.as_server(peer, self._key)
        except OSError:
            peer.close()
            return
        finally:
            with suppress(ValueError):
                self._unauthenticated.remove(peer)
        self._on_connection(peer)
