"""Each end of a new connection proves that it holds the key, before either unpickles anything."""

import hmac
import secrets
import socket

_SIZE = 32  # of a key, a challenge and a proof


def new_key() -> bytes:
    return secrets.token_bytes(_SIZE)


def as_caller(peer: socket.socket, key: bytes) -> None:
    theirs, ours = _read(peer), secrets.token_bytes(_SIZE)
    peer.sendall(ours + _proof(key, b"caller", theirs + ours))
    _expect(peer, _proof(key, b"role", theirs + ours))


def as_role(peer: socket.socket, key: bytes) -> None:
    """The caller goes first, so a stranger is given nothing that depends on the key."""
    peer.sendall(ours := secrets.token_bytes(_SIZE))
    theirs = _read(peer)
    _expect(peer, _proof(key, b"caller", ours + theirs))
    peer.sendall(_proof(key, b"role", ours + theirs))


def _proof(key: bytes, side: bytes, challenges: bytes) -> bytes:
    """It names its side, so that neither can pass by echoing the other."""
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
