"""Other engines, run at their best on the same weights, prompt ids and threads, for `bench --peers`."""

from importlib import import_module
from types import ModuleType

from outrider.platform.errors import unknown
from outrider.tuning.peers.base import Peer, Reply, Setting

__all__ = ["PEERS", "Peer", "Reply", "Setting", "check_peer", "open_peer"]

PEERS = {"transformers": "transformers", "llama.cpp": "llama_cpp"}  # name: its package here


def check_peer(name: str) -> None:
    """Refuse a peer that is unknown or not installed, without loading a model."""
    _package(name).check()


def open_peer(name: str, setting: Setting) -> Peer:
    """Load every variant of a peer. The caller closes it."""
    return _package(name).load(setting)


def _package(name: str) -> ModuleType:
    if name not in PEERS:
        raise unknown("peer", name, PEERS)
    return import_module(f"{__name__}.{PEERS[name]}")
