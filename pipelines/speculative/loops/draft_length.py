"""The draft length of the overlapped loop: how many tokens to draft during one forward pass of the target."""

from functools import cache
from statistics import fmean

from outrider.pipelines.speculative.drafter import DrafterContext, History
from outrider.pipelines.speculative.drafters.async_drafter import DraftLengthFn

_ASSUMED_ACCEPTANCE = 0.8  # matters only where a wider forward pass costs more
_MAX_LENGTH = 32
_MODEL_FREE_LENGTH = 5  # for a drafter with no model, whose steps cost next to nothing


def overlapped_draft_length(length: int | None, context: DrafterContext) -> DraftLengthFn:
    """Uses `length` if it is set, and otherwise the fastest length by the cost tables.

    Where the target's forward pass costs the same at any width, that is the ratio of the two models' speeds, so both
    finish together. On a CPU a wider pass costs more, and the draft is cut to the length that still pays.
    """
    target, draft = context.target_cost, context.draft_cost
    if length or not target or not draft:
        return lambda histories: length or _MODEL_FREE_LENGTH

    @cache
    def best(batch: int, context_length: int) -> int:
        def rate(size: int) -> float:
            """Between two rejections there is one round with a single row, and some rounds with `size` rows."""
            drafting = size * draft(batch, batch, context_length)
            narrow, wide = (max(drafting, target(batch * width, batch, context_length)) for width in (1, size))
            return 1 / (narrow + wide * (_ASSUMED_ACCEPTANCE / (1 - _ASSUMED_ACCEPTANCE**size)))

        return max(range(1, _MAX_LENGTH + 1), key=rate)

    def for_batch(histories: list[History]) -> int:
        context_length = round(fmean(len(history.tokens) for history in histories))
        return best(len(histories), 1 << context_length.bit_length() >> 1)  # rounded down to a power of two

    return for_batch
