"""llama.cpp's server: plain, with n-gram lookup, and with a draft model.

It reads these environment variables:

    LLAMA_CPP_DIR                     a source checkout with its `build/bin`
    OUTRIDER_LLAMA_CPP_WEIGHTS        `bf16` or `f16`; unset, a short probe picks one for each variant
    OUTRIDER_LLAMA_CPP_FLAGS          more flags for every server; a repeated flag's last value holds
    OUTRIDER_LLAMA_CPP_LOOKUP_FLAGS   more flags for `llama.cpp-lookup`
    OUTRIDER_LLAMA_CPP_DRAFT_FLAGS    more flags for `llama.cpp-draft`
"""

from outrider.tuning.peers.base import Peer, Setting, candidates
from outrider.tuning.peers.llama_cpp.checkout import Checkout
from outrider.tuning.peers.llama_cpp.peer import LlamaCpp


def check() -> None:
    Checkout.find()
    _weight_types()


def load(setting: Setting) -> Peer:
    return LlamaCpp(setting, Checkout.find(), _weight_types())


def _weight_types() -> list[str]:
    return candidates("OUTRIDER_LLAMA_CPP_WEIGHTS", ["bf16", "f16"])
