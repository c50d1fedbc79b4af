"""What any pass of a model takes on one device, a prompt's included: enough to time a run without making it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outrider.platform.cost import CostCurve, CurveKey, measure_curve, stored_curve, time_pass
from outrider.platform.model import Model
from outrider.platform.segments import Segment

_DRAWN_WIDTHS = (*range(1, 18), 24, 32, 48)  # each of the common ones, since kernels work in tiles and so in steps
_READ_WIDTHS = (1, 2, 4, 6, 8, 16, 48, 128, 256)
_REPEATS = 3
_ENGINE_S = 1e-4  # what the engine and a drafter spend around a pass


@dataclass(frozen=True)
class Prices:
    description: str
    planning: CostCurve  # the stored one, by which methods decide
    drawing: CostCurve  # a typical pass, with a token drawn from every row
    reading: CostCurve  # and with one from the last row alone
    around: float = 0.0  # each pass
    weight_bytes: int = 0
    slot_bytes: int = 0

    @classmethod
    def flat(cls, seconds: float) -> "Prices":
        curve = CostCurve.flat(seconds)
        return cls(f"{seconds * 1e3:.3g} ms a pass", curve, curve, curve)

    def __call__(self, segments: Sequence[Segment]) -> float:
        curve, rows = self.drawing, sum(map(len, segments))
        drawn = max(1, sum(len(segment.want.draws) for segment in segments))
        attention = sum(
            (len(segment.context) + len(segment) / 2) * (curve.per_key + (len(segment) - 1) * curve.per_pair)
            for segment in segments
        )
        return curve(drawn, len(segments)) + max(0, self.reading(rows) - self.reading(drawn)) + attention + self.around


def measure_prices(model: Model, key: CurveKey) -> Prices:
    """It overwrites the model's cache."""
    planning, drawing = stored_curve(model, key), measure_curve(model, _DRAWN_WIDTHS, np.median)
    widths = [width for width in _READ_WIDTHS if width <= min(model.capacity, model.window)]
    rounds = [[time_pass(model, width, drawn=1) for width in widths] for _ in range(_REPEATS)]
    reading = CostCurve(widths, np.median(rounds, 0).tolist(), 0, 0, 0)
    return Prices(model.description, planning, drawing, reading, _ENGINE_S, model.weight_bytes, model.slot_bytes)
