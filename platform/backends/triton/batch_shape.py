"""All that decides a pass's launches. Passes of one shape share a graph, and the rest of them is in buffers."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from outrider.platform.backends.triton.kernels.sampling_tensors import is_filtered
from outrider.platform.core.segments import Segment

# Up to 64 rows a pass costs what reading the weights does, so padding is nearly free. Later it is not.
CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 513, 32))
_LEAST_EDITS = 256


class BatchShape(NamedTuple):
    rows: int
    segments: int
    output_rows: int
    selects_rows: bool  # whether the wanted rows must be picked out
    has_input_hidden_states: bool  # whether it starts from hidden rows
    aux_hidden_layers: tuple[int, ...]
    num_candidates: int  # 0 if nothing is drawn
    num_logprobs: int
    logprob_stats: bool
    filtered: bool
    adjustment_capacity: int  # room for edited ids, and for words of allowed ones
    chain_length: int  # each after the first has a row for each segment, whose token the step before drew

    @classmethod
    def of(cls, segments: Sequence[Segment], vocabulary: int, steps: int = 1) -> "BatchShape":
        """Above the ladder, the rows are not rounded up."""
        wants = [segment.output_spec for segment in segments]
        count, wanted = sum(map(len, segments)), sum(len(want.rows) for want in wants)
        rows = CAPTURE_SIZES[bisect_left(CAPTURE_SIZES, count)] if count <= CAPTURE_SIZES[-1] else count
        drawing = [want for want in wants if want.sampling]
        draws = [draw for want in drawing for draw in want.sampling]
        edits = [draw.adjustments for draw in draws if draw.adjustments]
        room = max(
            sum(len(e.token_ids) for e in edits),
            sum(len(e.token_bitmask) for e in edits if e.token_bitmask is not None),
        )
        return cls(
            rows=rows,
            segments=min(_doubled(len(segments)), rows),
            output_rows=rows if wanted == count else min(_doubled(wanted), rows),
            selects_rows=wanted < count,
            has_input_hidden_states=any(segment.input_hidden_states is not None for segment in segments),
            aux_hidden_layers=tuple(sorted({layer for want in wants for layer in want.aux_hidden_layers})),
            num_candidates=min(max((want.num_candidates for want in drawing), default=0), vocabulary),
            num_logprobs=min(_doubled(max((want.num_logprobs for want in drawing), default=0)), vocabulary),
            logprob_stats=any(want.logprob_stats for want in drawing),
            filtered=any(map(is_filtered, draws)),
            adjustment_capacity=_doubled(max(room, _LEAST_EDITS)) if edits else 0,
            chain_length=steps,
        )

    @property
    def is_capturable(self) -> bool:
        return self.rows <= CAPTURE_SIZES[-1]

    def __str__(self) -> str:
        return f"a pass of {self.rows} rows" if self.chain_length == 1 else f"a loop of {self.chain_length} draft steps"


def _doubled(count: int) -> int:
    """The next power of two, or 0."""
    return count and 1 << (count - 1).bit_length()
