"""Checkpoints as GGUF files, made by llama.cpp's own tools and kept for the next run."""

import hashlib
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from outrider.platform.models.identity import model_identity
from outrider.platform.paths import cache_dir
from outrider.tuning.peers.llama_cpp.checkout import Checkout, run

CONVERTER_TYPES = ("bf16", "f16", "q8_0")


def gguf(checkout: Checkout, folder: Path, weight_type: str) -> Path:
    path = cache_dir() / "gguf" / f"{_fingerprint(checkout, folder)}-{weight_type}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    purpose = f"convert {folder} to {weight_type}"
    with TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch) / path.name
        if weight_type in CONVERTER_TYPES:
            run(purpose, sys.executable, checkout.converter, folder, "--outtype", weight_type, "--outfile", partial)
        else:
            run(purpose, checkout.quantize, gguf(checkout, folder, "bf16"), partial, weight_type)
        partial.replace(path)
    return path


def _fingerprint(checkout: Checkout, folder: Path) -> str:
    """Changes with the model's identity or the converter."""
    return hashlib.sha256(checkout.converter.read_bytes() + model_identity(str(folder)).encode()).hexdigest()[:16]
