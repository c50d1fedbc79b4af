"""How far a drafter gets while the target makes one pass."""

from functools import cache
from statistics import fmean

from outrider.pipelines.speculative.drafter import DrafterContext, History
from outrider.pipelines.speculative.drafters.async_drafter import DraftLengthFn

_ACCEPTANCE = 0.8  # assumed. It matters only where a wider pass costs more
_LONGEST = 32
_FREE = 5  # for a drafter with no model, whose steps cost next to nothing


def overlapped_draft_length(length: int | None, resources: DrafterContext) -> DraftLengthFn:
    """`length`, or else the best by the measured cost curves.

    Where the target's pass costs the same at any width, that is the two models' speed ratio, at which both finish
    together. On a CPU a wide pass costs more, and the window is cut to what still pays.
    """
    target, draft = resources.target_cost, resources.draft_cost
    if length or not target or not draft:
        return lambda histories: length or _FREE

    @cache
    def best(batch: int, context: int) -> int:
        def rate(size: int) -> float:
            """Between two rejections come one round that feeds a single token, and some that feed `size`."""
            drafting, wide_rounds = size * draft(batch, batch, context), _ACCEPTANCE / (1 - _ACCEPTANCE**size)
            narrow, wide = (max(drafting, target(batch * width, batch, context)) for width in (1, size))
            return 1 / (narrow + wide_rounds * wide)

        return max(range(1, _LONGEST + 1), key=rate)

    def for_batch(histories: list[History]) -> int:
        context = round(fmean(len(history.tokens) for history in histories))
        return best(len(histories), 1 << context.bit_length() >> 1)

    return for_batch
