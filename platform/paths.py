"""Where outrider keeps what it can make again: cost curves, built kernels, converted weights."""

import os
from pathlib import Path


def cache_dir() -> Path:
    if chosen := os.environ.get("OUTRIDER_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outrider"
