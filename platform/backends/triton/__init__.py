"""The triton back end: the operations on Triton kernels, replayed as CUDA graphs. It starts at `model.py`."""

import importlib


def unavailable_reason(device: str) -> str | None:
    """Why it cannot run on this device, as the end of a sentence. Only this may be imported without Triton."""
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
