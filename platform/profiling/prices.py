"""What any pass of a model takes on one device, a prompt's included: enough to time a run without making it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outrider.platform.core.model import Model
from outrider.platform.core.segments import Segment
from outrider.platform.profiling.cost import CostKey, CostTable, cached_cost_table, measure_cost_table, time_pass

_DRAWN_WIDTHS = (*range(1, 18), 24, 32, 48)  # each of the common ones, since kernels work in tiles and so in steps
_READ_WIDTHS = (1, 2, 4, 6, 8, 16, 48, 128, 256)
_REPEATS = 3
_ENGINE_S = 1e-4  # what the engine and a drafter spend around a pass


@dataclass(frozen=True)
class Prices:
    description: str
    planning: CostTable  # the stored one, by which methods decide
    drawing: CostTable  # a typical pass, with a token drawn from every row
    reading: CostTable  # and with one from the last row alone
    around: float = 0.0  # each pass
    weight_bytes: int = 0
    slot_bytes: int = 0

    @classmethod
    def flat(cls, seconds: float) -> "Prices":
        curve = CostTable.flat(seconds)
        return cls(f"{seconds * 1e3:.3g} ms a pass", curve, curve, curve)

    def __call__(self, segments: Sequence[Segment]) -> float:
        curve, rows = self.drawing, sum(map(len, segments))
        drawn = max(1, sum(len(segment.output_spec.sampling) for segment in segments))
        attention = sum(
            (len(segment.context) + len(segment) / 2) * (curve.per_key + (len(segment) - 1) * curve.per_pair)
            for segment in segments
        )
        return curve(drawn, len(segments)) + max(0, self.reading(rows) - self.reading(drawn)) + attention + self.around


def measure_prices(model: Model, key: CostKey) -> Prices:
    """It overwrites the model's cache."""
    planning, drawing = cached_cost_table(model, key), measure_cost_table(model, _DRAWN_WIDTHS, np.median)
    widths = [width for width in _READ_WIDTHS if width <= min(model.num_kv_slots, model.max_model_len)]
    rounds = [[time_pass(model, width, drawn=1) for width in widths] for _ in range(_REPEATS)]
    reading = CostTable(widths, np.median(rounds, 0).tolist(), 0, 0, 0)
    return Prices(model.description, planning, drawing, reading, _ENGINE_S, model.weight_bytes, model.slot_bytes)
