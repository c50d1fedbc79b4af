"""The wire format of every RPC connection: numbered messages with a size cap, and heartbeats."""

import select
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

MAX_MESSAGE_BYTES = 2**30
# Messages are numbered from 1. A server's heartbeats are empty frames with one of these numbers.
STARTING_HEARTBEAT, HEARTBEAT = -1, 0

HEADER = struct.Struct("!qI")  # number, length
_READ_BYTES = 2**16  # each read allocates this much, and a larger buffer would need an mmap call


def heartbeat_interval_s(heartbeat_timeout_s: float) -> float:
    """The time between a server's heartbeats, if its clients give up after `heartbeat_timeout_s` of silence."""
    return min(1, heartbeat_timeout_s / 5)


def split_frames(inbox: bytearray) -> Iterator[tuple[int, bytearray]]:
    """Takes each whole message off the front of `inbox`, and yields its number and its bytes.

    A message is removed only when the next one is asked for, so after an interruption it may be yielded again.
    """
    while len(inbox) >= HEADER.size:
        number, length = HEADER.unpack_from(inbox)
        if length > MAX_MESSAGE_BYTES:
            raise ConnectionError(f"a message of {length} bytes was announced")
        if len(inbox) < (end := HEADER.size + length):
            return
        yield number, inbox[HEADER.size : end]
        del inbox[:end]


class FramedSocket:
    """A connection for threads. Any thread may send, without waiting for the peer, and one at a time may receive.

    A Ctrl-C at any point loses no bytes, so the connection stays usable.
    """

    _socket: socket.socket

    def __init__(self) -> None:
        self.bytes_sent = 0
        self._inbox, self._outbox = bytearray(), bytearray()
        self._sending = threading.Lock()
        self._wakeup: SimpleQueue[None] = SimpleQueue()
        self._readable = select.poll()
        self._attached = self._closed = False

    def attach(self, connected: socket.socket) -> None:
        """Starts to use an authenticated socket. Messages that were sent before this call go out first."""
        connected.setblocking(False)
        self._readable.register(connected, select.POLLIN)
        self._socket, self._attached = connected, True

    @property
    def is_backed_up(self) -> bool:
        return bool(self._outbox)

    def send(self, number: int, message: bytes = b"") -> None:
        frame = HEADER.pack(number, len(message)) + message
        with self._sending:
            self._outbox += frame
            self.bytes_sent += len(frame)
            if self._attached and not self._flush():
                self._wakeup.put(None)

    def wait(self, seconds: float) -> bool:
        """Waits until there are bytes to receive or the peer has closed. Returns false on a timeout."""
        return bool(self._readable.poll(seconds * 1000))

    def receive(self) -> Iterator[tuple[int, bytearray]]:
        """Reads once, and yields the messages that are now whole. Raises `OSError` once the peer has closed."""
        inbox, before = self._inbox, len(self._inbox)
        try:
            _apply_uninterrupted(_READ_BYTES, self._socket.recv, inbox.extend)
            ended = len(inbox) == before
        except BlockingIOError:
            ended = False
        yield from split_frames(inbox)
        if ended:
            raise ConnectionError("the connection was closed")

    def run_writer(self, periodic: Callable[[], None], every_s: float) -> None:
        """Runs on a background thread until `close`. It writes what `send` left buffered, and calls `periodic`."""
        writable = select.poll()
        writable.register(self._socket, select.POLLOUT)
        while not self._closed:
            periodic()
            with self._sending:
                flushed = self._flush()
            if flushed:
                with suppress(Empty):
                    self._wakeup.get(timeout=every_s)
            else:
                writable.poll(every_s * 1000)
        with self._sending:
            self._outbox.clear()
            self._socket.close()

    def close(self) -> None:
        """Wakes every thread that waits on the socket."""
        self._closed = True
        self._wakeup.put(None)
        if self._attached:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _flush(self) -> bool:
        """Writes once. Returns whether the outbox is now empty."""
        try:
            if self._outbox:
                _apply_uninterrupted(self._outbox, self._socket.send, slice, self._outbox.__delitem__)
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()  # `receive` reports the end, after whatever the peer sent before it
        return not self._outbox


def _apply_uninterrupted(value: Any, *builtins: Callable[[Any], Any]) -> None:
    """Passes `value` through each function with no bytecode in between, so that no signal handler can run there."""
    values = iter((value,))
    for builtin in builtins:
        values = map(builtin, values)
    next(values)
