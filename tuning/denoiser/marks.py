"""What tells the engine that a stock checkpoint is a denoiser."""

from dataclasses import asdict
from typing import Any

from outrider.platform.models.denoising import Denoising
from outrider.platform.models.families import OWN_KEY, OWN_VERSION


def denoiser_mark(denoising: Denoising) -> dict[str, Any]:
    """The entry for config.json."""
    stated = {name: value for name, value in asdict(denoising).items() if name != "infills" and value is not None}
    return {OWN_KEY: {"version": OWN_VERSION} | stated}
