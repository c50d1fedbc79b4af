"""The declaration of a calibration."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from outrider.pipelines.decoder import Decoder
from outrider.platform.config import DecoderConfig
from outrider.tuning.progress import ProgressCallback
from outrider.tuning.training.data import TrainingText


class CalibrationResult(NamedTuple):
    """The decoder settings that a calibration chose, and their metrics on held-out texts."""

    settings: dict[str, Any]
    metrics: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class CalibrationSpec:
    """A calibration's options, its check of the input, and its search."""

    options: type[Any]
    check: Callable[[Any, DecoderConfig, Decoder], None]  # refuses bad input before any text is generated
    search: Callable[[Any, DecoderConfig, list[TrainingText], Path, ProgressCallback], CalibrationResult]
