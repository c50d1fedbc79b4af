"""The triton back end: Triton kernels that are replayed as CUDA graphs. Start at `model.py`.

Only this module of the package can be imported without Triton.
"""

import importlib

from outrider.platform.core.capabilities import NATIVE_CAPABILITIES, Capability

CAPABILITIES = NATIVE_CAPABILITIES | {Capability.PACKED_WEIGHTS, Capability.BATCH_INVARIANCE}


def unavailable_reason(device: str) -> str | None:
    """Why the back end cannot run on this device, as the end of a sentence, or None if it can."""
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        return "needs Triton. Install it with pip install triton, or use backend: auto."
    if device == "cuda" or (device == "cpu" and triton.knobs.runtime.interpret):
        return None
    return (
        f"needs an NVIDIA GPU, and the device is {device}. Use backend: auto, "
        "or set TRITON_INTERPRET=1 to run its kernels slowly on the CPU."
    )
