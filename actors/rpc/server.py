"""A worker's end of its RPC connections."""

import pickle
import selectors
import socket
from collections.abc import Callable
from typing import Any

from outrider.actors.rpc.codec import RemoteFailure, encode
from outrider.actors.rpc.framing import HEARTBEAT, STARTING_HEARTBEAT, FramedSocket, heartbeat_interval_s
from outrider.actors.rpc.listener import RpcListener


class RpcServer:
    """Serves the methods of one worker.

    One thread builds the worker and runs every call. Each connection has another thread, which sends its heartbeats.
    """

    def __init__(self, host: str, key: bytes, heartbeat_timeout_s: float) -> None:
        self._heartbeat, self._heartbeat_interval_s = STARTING_HEARTBEAT, heartbeat_interval_s(heartbeat_timeout_s)
        self._selector = selectors.DefaultSelector()  # epoll and kqueue take new sockets while another thread waits
        self._connections: set[FramedSocket] = set()
        self.address = RpcListener(host, key, self._run_connection).address

    def serve(self, build: Callable[[], object]) -> None:
        """Builds the worker and answers calls for ever. If `build` raises, its exception is the reply to every call."""
        try:
            worker = build()
        except Exception as error:
            worker = RemoteFailure.of(error)
        self._heartbeat = HEARTBEAT
        for connection in self._connections.copy():
            connection.send(HEARTBEAT)
        while True:
            for ready, _ in self._selector.select():
                connection = ready.data
                try:
                    for number, call in connection.receive():
                        connection.send(number, _answer(worker, call))
                except OSError:
                    self._selector.unregister(ready.fileobj)
                    self._connections.remove(connection)
                    connection.close()

    def _run_connection(self, peer: socket.socket) -> None:
        def send_heartbeat() -> None:
            if not connection.is_backed_up:  # or heartbeats would pile up for a client that has stopped reading
                connection.send(self._heartbeat)

        connection = FramedSocket()
        connection.attach(peer)
        self._connections.add(connection)
        self._selector.register(peer, selectors.EVENT_READ, connection)
        connection.run_writer(send_heartbeat, self._heartbeat_interval_s)


def _answer(worker: Any, call: bytearray) -> bytes:
    if isinstance(worker, RemoteFailure):
        return encode(worker)
    try:
        method, args = pickle.loads(call)
        return encode(getattr(worker, method)(*args))
    except Exception as error:
        return encode(RemoteFailure.of(error))
