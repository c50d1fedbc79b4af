"""Messages between a gateway and a replica: the roles' kind of connection, for an event loop.

A streamed Serve handle would make a Ray object of every token, with CPU time that the engine needs.
"""

import asyncio
import pickle
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, cast

from outrider.actors.rpc import handshake
from outrider.actors.rpc.codec import encode
from outrider.actors.rpc.framing import HEADER

_HANDSHAKE_S = 5
_handshakes = ThreadPoolExecutor(64, "outrider-handshake")


class RpcEndpoint(NamedTuple):
    """How to reach a replica."""

    host: str
    port: int
    key: bytes

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


class AsyncConnection(asyncio.Protocol):
    """Either end. Each reads all that comes, so sending never waits."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._inbox = bytearray()

    def receive(self, number: int, message: Any) -> None:
        raise NotImplementedError

    def send(self, number: int, message: object = None) -> None:
        if not self._transport.is_closing():
            data = encode(message)
            self._transport.write(HEADER.pack(number, len(data)) + data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._inbox += data
        while len(self._inbox) >= HEADER.size:
            number, length = HEADER.unpack_from(self._inbox)
            if len(self._inbox) < (end := HEADER.size + length):
                return
            message = pickle.loads(self._inbox[HEADER.size : end])
            del self._inbox[:end]
            self.receive(number, message)


class AsyncListener:
    """Gives a new channel to each caller that proves that it holds the door's key."""

    def __init__(self, host: str, make: Callable[[], AsyncConnection]) -> None:
        self._socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._socket.setblocking(False)
        self.endpoint, self._make = RpcEndpoint(host, self._socket.getsockname()[1], handshake.new_key()), make
        self._tasks = {asyncio.create_task(self._accept())}

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _accept(self) -> None:
        with self._socket:
            while True:
                try:
                    peer, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                except OSError:  # such as no descriptor to spare
                    await asyncio.sleep(1)
                    continue
                self._tasks.add(task := asyncio.create_task(self._admit(peer)))
                task.add_done_callback(self._tasks.discard)

    async def _admit(self, peer: socket.socket) -> None:
        with suppress(OSError):
            await _open(peer, lambda: handshake.as_role(peer, self.endpoint.key), self._make())


async def connect(door: RpcEndpoint, channel: AsyncConnection) -> None:
    """Raises `OSError` if nobody with that key answers."""
    peer = socket.socket(socket.AF_INET6 if ":" in door.host else socket.AF_INET)

    def greet() -> None:
        peer.connect((door.host, door.port))
        handshake.as_caller(peer, door.key)

    await _open(peer, greet, channel)


async def _open(peer: socket.socket, greet: Callable[[], None], channel: AsyncConnection) -> None:
    loop = asyncio.get_running_loop()
    try:
        peer.settimeout(_HANDSHAKE_S)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await loop.run_in_executor(_handshakes, greet)
        await loop.create_connection(lambda: channel, sock=peer)
    except BaseException:
        peer.close()
        raise
