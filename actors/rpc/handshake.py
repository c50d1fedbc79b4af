"""The handshake in which both ends of a connection prove that they hold the key, before either unpickles anything."""

import hmac
import secrets
import socket
from dataclasses import dataclass, field

Address = tuple[str, int]

_SIZE = 32  # bytes in a key, a challenge or a proof


@dataclass(frozen=True)
class RpcEndpoint:
    """A server's address and key. Serve's controller unpickles this class, so this module must not import torch."""

    address: Address
    key: bytes = field(repr=False)


def new_key() -> bytes:
    return secrets.token_bytes(_SIZE)


def connect(address: Address, key: bytes, timeout_s: float) -> socket.socket:
    """Opens an authenticated connection. Raises `OSError` if no server with that key answers in time."""
    peer = socket.create_connection(address, timeout_s)
    try:
        as_client(peer, key)
    except OSError:
        peer.close()
        raise
    return peer


def as_client(peer: socket.socket, key: bytes) -> None:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    theirs, ours = _read(peer), secrets.token_bytes(_SIZE)
    peer.sendall(ours + _proof(key, b"client", theirs + ours))
    _expect(peer, _proof(key, b"server", theirs + ours))


def as_server(peer: socket.socket, key: bytes) -> None:
    """The client proves itself first, so an unauthenticated client receives nothing that depends on the key."""
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.sendall(ours := secrets.token_bytes(_SIZE))
    theirs = _read(peer)
    _expect(peer, _proof(key, b"client", ours + theirs))
    peer.sendall(_proof(key, b"server", ours + theirs))


def _proof(key: bytes, side: bytes, challenges: bytes) -> bytes:
    """A proof includes the name of its side, so that neither side can pass by echoing the other's proof."""
    return hmac.digest(key, side + challenges, "sha256")


def _expect(peer: socket.socket, proof: bytes) -> None:
    if not hmac.compare_digest(_read(peer), proof):
        raise ConnectionError("the peer does not hold the key")


def _read(peer: socket.socket) -> bytes:
    data = b""
    while len(data) < _SIZE:
        if not (more := peer.recv(_SIZE - len(data))):
            raise ConnectionError("the peer hung up during the handshake")
        data += more
    return data
