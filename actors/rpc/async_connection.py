"""An RPC connection for an event loop, as between the gateway and a replica."""

import asyncio
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from outrider.actors.rpc import handshake
from outrider.actors.rpc.codec import encode
from outrider.actors.rpc.framing import HEADER, HEARTBEAT, heartbeat_interval_s, split_frames

_CONNECT_TIMEOUT_S = 5
_connecting = ThreadPoolExecutor(64, "outrider-connect")  # so that unreachable servers hold up no other work


class AsyncConnection(asyncio.Protocol):
    """Either end of a connection. Both ends read all that arrives, so sending never waits."""

    _transport: asyncio.Transport

    def __init__(self, heartbeat_timeout_s: float) -> None:
        self._timeout_s, self._interval_s = heartbeat_timeout_s, heartbeat_interval_s(heartbeat_timeout_s)
        self._inbox, self._silent_s = bytearray(), 0.0

    async def connect(self, address: handshake.Address, key: bytes) -> None:
        """Opens the client's end, which closes once the server has been silent for the heartbeat timeout."""
        loop = asyncio.get_running_loop()
        peer = await loop.run_in_executor(_connecting, handshake.connect, address, key, _CONNECT_TIMEOUT_S)
        await loop.create_connection(lambda: self, sock=peer)
        loop.call_later(self._interval_s, self._count_silence)

    async def accept(self, peer: socket.socket) -> None:
        """Opens the server's end on a socket from an `RpcListener`, and starts its heartbeats."""
        await asyncio.get_running_loop().create_connection(lambda: self, sock=peer)
        self._send_heartbeat()

    def receive(self, number: int, message: Any) -> None:
        """Handles one message. Heartbeats are not passed here."""
        raise NotImplementedError

    def send(self, number: int, message: object = None) -> None:
        if not self._transport.is_closing():
            data = encode(message)
            self._transport.write(HEADER.pack(number, len(data)) + data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        """asyncio closes the connection if this raises, as it does for a message over the size cap."""
        self._inbox += data
        self._silent_s = 0
        for number, message in split_frames(self._inbox):
            if number != HEARTBEAT:
                self.receive(number, pickle.loads(message))

    def _send_heartbeat(self) -> None:
        if not self._transport.is_closing():
            if not self._transport.get_write_buffer_size():
                self._transport.write(HEADER.pack(HEARTBEAT, 0))
            asyncio.get_running_loop().call_later(self._interval_s, self._send_heartbeat)

    def _count_silence(self) -> None:
        self._silent_s += self._interval_s  # not read from the clock, since this process may have been suspended
        if self._silent_s > self._timeout_s:
            self._transport.abort()
        elif not self._transport.is_closing():
            asyncio.get_running_loop().call_later(self._interval_s, self._count_silence)
