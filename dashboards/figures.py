"""How figures are written, the same in a terminal and on a page."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outrider.tuning.bench import Comparison
    from outrider.tuning.summary import Row


def number(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None else format(value, form)


def speedup(row: "Row") -> str:
    interval = " ({:.2f}-{:.2f})".format(*row.speedup_interval) if row.speedup_interval else ""
    return f"{number(row.speedup)}x{interval}" if row.speedup else "-"


def settings(options: Mapping[str, Any] | None) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in (options or {}).items())


def verdict(comparison: "Comparison") -> str:
    faults = "".join(f"{method} is not counted: {why}. " for method, why in comparison.faults.items())
    return faults + _claim(comparison.winner)


def _claim(winner: "Row") -> str:
    if winner.method == "plain":
        return "Nothing was faster than plain decoding."
    claim = f"{winner.method} is fastest, at {speedup(winner)} the speed of plain decoding."
    tie = winner.speedup_interval and winner.speedup_interval[0] <= 1
    return f"{claim} That is within the noise: call it a tie." if tie else claim
