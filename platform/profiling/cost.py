"""What a pass costs on this machine, by its width and its context. It is stored, so that runs repeat."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from outrider.platform.core.files import cache_dir, write_atomically
from outrider.platform.core.model import Model
from outrider.platform.core.segments import OutputSpec, SamplingMetadata, Segment
from outrider.platform.settings.schema import check_value

log = logging.getLogger(__name__)

FORMAT_VERSION = 3  # raise it also when the kernels change speed, so that stored curves are measured again
_WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 48)
_CONTEXT, _WIDE, _BATCH = 1024, 16, 8
_REPEATS = 3
_MAX_WIDTH = 65536
_MAX_AGE_S = 30 * 86400
_TOLERANCE, _NOISE_S = 1.5, 5e-4  # how far a pass may differ from the stored curve: by this factor, plus this time
_ABSURD = 100  # no load on the machine makes the fastest of a few passes this many times slower
_BUSY_SHARE, _CLOCK_TICKS_S = 0.15, 0.02  # of the time lost to other work; and what a coarse CPU clock may miss


@dataclass(frozen=True)
class CostTable:
    widths: list[int]
    seconds: list[float]  # for one sequence of each width, with no context
    per_sequence: float  # for each further sequence in the batch
    per_key: float  # for each token of context
    per_pair: float  # for each token of context and each row after the first

    @classmethod
    def flat(cls, seconds: float) -> "CostTable":
        return cls([1, 2], [seconds] * 2, 0, 0, 0)

    def __call__(self, rows: int, sequences: int = 1, context: float = 0) -> float:
        """Seconds for `rows` rows in all, over `sequences` whose contexts have that mean length."""
        widest = len(self._table) - 1
        base = self._table[rows] if rows <= widest else self._table[widest] + (rows - widest) * self._per_further_row
        attention = context * (sequences * self.per_key + (rows - sequences) * self.per_pair)
        return base + (sequences - 1) * self.per_sequence + attention

    @cached_property
    def _per_further_row(self) -> float:
        widest = len(self._table) - 1
        return max(0.0, self._table[widest] - self._table[widest // 2]) / (widest - widest // 2)

    @cached_property
    def _table(self) -> list[float]:
        return np.interp(np.arange(self.widths[-1] + 1), self.widths, self.seconds).tolist()


class CostKey(NamedTuple):
    machine: str  # the name of the device
    model: str  # the model's identity


def cached_cost_table(model: Model, key: CostKey) -> CostTable:
    """The model's curve, which is timed now unless a trustworthy one is stored.

    Timing and checking a curve overwrite the KV cache, so call this before any request.
    """
    if model.simulated_cost:
        return model.simulated_cost
    import torch  # not at the top, since `outrider methods` imports this module and must stay quick

    subject = [*key, torch.__version__, model.description, model.weight_bytes, model.slot_bytes, *_limits(model)]
    path = cache_dir() / "curves" / f"{hashlib.sha256(repr(subject).encode()).hexdigest()[:16]}.json"
    timing = _read_timing(path)
    if not timing or (timing != _trusted.get(path) and _is_doubtful(timing, model)):
        log.info("Timing passes on %s", model.description)
        stopwatch = _Stopwatch()
        timing = _Timing(measure_cost_table(model), stopwatch.was_interrupted(), time.time())
        with suppress(OSError):  # a read-only home only means timing again
            write_atomically(path, json.dumps({"version": FORMAT_VERSION, "of": subject, **asdict(timing)}))
    _trusted[path] = timing
    return timing.curve


@dataclass(frozen=True)
class _Timing:
    curve: CostTable
    busy: bool  # whether other work took the processor while the curve was timed
    timed_at: float


_trusted: dict[Path, _Timing] = {}  # the curves that this process has checked, which it does not check again


class _Stopwatch:
    """Tells a busy machine by the time that this thread did not get to run."""

    def __init__(self) -> None:
        self._wall, self._cpu = time.perf_counter(), time.thread_time()

    def was_interrupted(self) -> bool:
        wall, cpu = time.perf_counter() - self._wall, time.thread_time() - self._cpu
        return wall - cpu > max(_BUSY_SHARE * wall, _CLOCK_TICKS_S)


def _read_timing(path: Path) -> _Timing | None:
    """None if the file is missing, damaged or of another version."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (stored := json.loads(path.read_bytes()))["version"] == FORMAT_VERSION:
            return _Timing(parse_cost_table(stored["curve"]), bool(stored["busy"]), float(stored["timed_at"]))
    return None


def parse_cost_table(values: Mapping[str, Any]) -> CostTable:
    """A curve from a file. Raises ValueError, KeyError or TypeError unless it gives every pass a positive time."""
    curve = CostTable(**{name: check_value(CostTable, name, values[name]) for name in values})
    widths = curve.widths
    if not widths or widths != sorted(set(widths)) or widths[0] < 1 or widths[-1] > _MAX_WIDTH:
        raise ValueError(f"a curve's widths must rise, from 1 to at most {_MAX_WIDTH}")
    if len(curve.seconds) != len(widths) or min(curve.seconds) <= 0:
        raise ValueError("a curve needs a positive time for each of its widths")
    if min(curve.per_sequence, curve.per_key, curve.per_pair) < 0:
        raise ValueError("a curve's times cannot be negative")
    return curve


def _is_doubtful(timing: _Timing, model: Model) -> bool:
    """Whether timing the curve again now should give a better one. It compares a few passes with the curve."""
    widths = sorted({1, min(_BATCH, _limits(model)[0])})
    time_pass(model, widths[-1])  # warms up
    stopwatch = _Stopwatch()
    pairs = [(timing.curve(width), min(time_pass(model, width) for _ in range(_REPEATS))) for width in widths]
    if any(stored > _TOLERANCE * now + _NOISE_S or now > _ABSURD * stored for stored, now in pairs):
        return True
    if stopwatch.was_interrupted():  # that explains slower passes, and a new curve would be no better
        return False
    is_old = not 0 <= time.time() - timing.timed_at < _MAX_AGE_S
    return timing.busy or is_old or any(now > _TOLERANCE * stored + _NOISE_S for stored, now in pairs)


def measure_cost_table(
    model: Model, widths: Sequence[int] = _WIDTHS, estimate: Callable[..., Any] = np.min
) -> CostTable:
    """Interference only ever adds time, so the least of a few rounds best shows the curve's shape."""
    widest, context = _limits(model)
    widths = [width for width in widths if width <= widest]
    wide, batch = (max(width for width in widths if width <= limit) for limit in (_WIDE, _BATCH))
    time_pass(model, widths[-1])  # warms up, and writes an entry to fill the context with
    slots = np.arange(context + wide, dtype=np.int32)
    entry = model.export_kv(slots[:1])
    model.import_kv(slots, entry.expand(len(slots), *entry.shape[1:]))

    shapes = [(width, 1, 0) for width in widths] + [(1, batch, 0), (1, 1, context), (wide, 1, context)]
    rounds = [[time_pass(model, *shape) for shape in shapes] for _ in range(_REPEATS)]
    *seconds, batched, deep, both = estimate(rounds, 0).tolist()
    at = dict(zip(widths, seconds, strict=True))
    per_key = max(0, deep - at[1]) / max(1, context)
    per_pair = max(0, (both - at[wide]) / max(1, context) - per_key) / max(1, wide - 1)
    return CostTable(widths, seconds, max(0, batched - at[batch]) / max(1, batch - 1), per_key, per_pair)


def time_pass(model: Model, rows: int, sequences: int = 1, context: int = 0, drawn: int | None = None) -> float:
    """Seconds for one pass, with a token `drawn` from so many rows, or all. It uses the first slots of the cache."""
    slots = np.arange(context + rows * sequences, dtype=np.int32)
    want = OutputSpec(range(rows - (drawn or rows), rows), [SamplingMetadata()] * (drawn or rows))
    segments = [
        Segment([0] * rows, range(context, context + rows), own, slots[:context], want)
        for own in slots[context:].reshape(sequences, rows)
    ]
    start = time.perf_counter()
    model.run(segments)
    return time.perf_counter() - start


def _limits(model: Model) -> tuple[int, int]:
    room = min(model.num_kv_slots, model.max_model_len)
    return min(room, _WIDTHS[-1]), max(0, min(_CONTEXT, room - _WIDE))
