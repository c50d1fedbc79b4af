"""Other engines, run at their best on the same weights, prompt ids and threads, for `bench --peers`."""

from importlib import import_module
from types import ModuleType

from outrider.platform.core.errors import unknown_name_error
from outrider.tuning.bench.peers.base import Peer, PeerConfig, PeerOutput

__all__ = ["PEERS", "Peer", "PeerConfig", "PeerOutput", "check_peer", "open_peer"]

PEERS = {"transformers": "transformers", "llama.cpp": "llama_cpp"}  # name: its package here


def check_peer(name: str) -> None:
    """Refuse a peer that is unknown or not installed, without loading a model."""
    _package(name).check()


def open_peer(name: str, setting: PeerConfig) -> Peer:
    """Load every variant of a peer. The caller closes it."""
    return _package(name).load(setting)


def _package(name: str) -> ModuleType:
    if name not in PEERS:
        raise unknown_name_error("peer", name, PEERS)
    return import_module(f"{__name__}.{PEERS[name]}")
