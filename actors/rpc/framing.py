"""Numbered messages over a socket, for either end of the channel. Sending never waits for the peer."""

import select
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

MAX_MESSAGE_BYTES = 2**30
# A call and its reply share a number, from 1 up. These two are a role's heartbeats.
BUILDING, SERVING = -1, 0

HEADER = struct.Struct("!qI")  # number, length
_READ_BYTES = 2**16  # each read allocates this much, and more would come from mmap


class FramedSocket:
    """Any thread may send, and one at a time receive. A Ctrl-C at any point leaves the stream in step."""

    _socket: socket.socket

    def __init__(self) -> None:
        self.bytes_sent = 0  # bytes
        self._inbox, self._outbox = bytearray(), bytearray()
        self._sending = threading.Lock()
        self._wakeup: SimpleQueue[None] = SimpleQueue()
        self._readable = select.poll()
        self._attached = self._closed = False

    def attach(self, connected: socket.socket) -> None:
        """What was sent before now has been kept, and goes first."""
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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
        """Whether there is something to receive, if only the end of the stream."""
        return bool(self._readable.poll(seconds * 1000))

    def receive(self) -> Iterator[tuple[int, bytearray]]:
        """The messages that are whole after one read. Raises `OSError` once the peer has gone.

        A message is forgotten only when the next is asked for, so after an interruption it may come twice.
        """
        inbox, before = self._inbox, len(self._inbox)
        try:
            _apply_uninterrupted(_READ_BYTES, self._socket.recv, inbox.extend)
            ended = len(inbox) == before
        except BlockingIOError:
            ended = False
        while len(inbox) >= HEADER.size:
            number, length = HEADER.unpack_from(inbox)
            if length > MAX_MESSAGE_BYTES:
                raise ConnectionError(f"a message of {length} bytes was announced")
            if len(inbox) < (end := HEADER.size + length):
                break
            yield number, inbox[HEADER.size : end]
            del inbox[:end]
        if ended:
            raise ConnectionError("the connection was closed")

    def run_writer(self, chore: Callable[[], None], every_s: float) -> None:
        """The work of a side thread until `close`: write what the socket had no room for, and do `chore`."""
        writable = select.poll()
        writable.register(self._socket, select.POLLOUT)
        while not self._closed:
            chore()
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
        """One write. Returns whether that was all."""
        try:
            if self._outbox:
                _apply_uninterrupted(self._outbox, self._socket.send, slice, self._outbox.__delitem__)
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()  # `receive` reports the end, after whatever the peer sent before it
        return not self._outbox


def _apply_uninterrupted(value: Any, *builtins: Callable[[Any], Any]) -> None:
    """Pass `value` through each in turn. Signal handlers run between bytecodes, and `map` leaves none in between."""
    values = iter((value,))
    for builtin in builtins:
        values = map(builtin, values)
    next(values)
