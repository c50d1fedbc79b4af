"""Peers: other engines that `bench` and `tune` run at their best settings, on the same weights, prompts and threads."""

import os
from collections.abc import Sequence

from outrider.platform.core.errors import unknown_name_error
from outrider.tuning.bench.peers.base import Peer, PeerConfig
from outrider.tuning.bench.peers.llama_cpp import LlamaCppBuild, LlamaCppPeer
from outrider.tuning.bench.peers.openvino import OpenVinoEnvironment, OpenVinoPeer

# For each peer: its weight types, and the environment variable that fixes the choice. Without that variable, OpenVINO
# takes the first type, and the other peers choose by a short probe.
_WEIGHT_TYPES = {
    "transformers": (("bfloat16", "float32"), "OUTRIDER_TRANSFORMERS_DTYPE"),
    "llama.cpp": (("bf16", "f16"), "OUTRIDER_LLAMA_CPP_WEIGHTS"),
    "openvino": (("fp16", "int8", "int4"), "OUTRIDER_OPENVINO_WEIGHTS"),
}
PEERS = tuple(_WEIGHT_TYPES)
# The environment variable that locates each peer that is installed apart from outrider.
LOCATION_VARIABLES = {"llama.cpp": "LLAMA_CPP_DIR", "openvino": "OUTRIDER_OPENVINO_PYTHON"}


def check_peer(name: str) -> None:
    """Refuses a peer that is unknown or not installed. It loads no model and does not import torch."""
    if name == "llama.cpp":
        LlamaCppBuild.find()
    if name == "openvino":
        OpenVinoEnvironment.find()
    _weight_types(name)


def open_peer(name: str, config: PeerConfig) -> Peer:
    """Loads every variant of a peer. The caller must close the peer."""
    weight_types = _weight_types(name)
    if name == "llama.cpp":
        return LlamaCppPeer(config, LlamaCppBuild.find(), weight_types)
    if name == "openvino":
        return OpenVinoPeer(config, OpenVinoEnvironment.find(), weight_types[0])
    from outrider.tuning.bench.peers.transformers import TransformersPeer

    return TransformersPeer(config, weight_types)


def _weight_types(peer: str) -> Sequence[str]:
    if peer not in _WEIGHT_TYPES:
        raise unknown_name_error("peer", peer, _WEIGHT_TYPES)
    choices, variable = _WEIGHT_TYPES[peer]
    if (fixed := os.environ.get(variable)) and fixed not in choices:
        raise unknown_name_error(f"{variable} value", fixed, choices)
    return [fixed] if fixed else choices
