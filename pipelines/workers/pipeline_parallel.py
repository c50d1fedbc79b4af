"""A target whose layers are split over several hosts. Rows travel as arrays, which pickle far faster than tensors."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import OutputSpec, Readout, Segment

if TYPE_CHECKING:
    from torch import Tensor

FloatArray = NDArray[np.float32]


class StageInput(NamedTuple):
    """A segment on its way into a stage."""

    segment: Segment
    inputs: FloatArray | None


class StageOutput(NamedTuple):
    """What comes out: rows for the next stage, or from the last one a readout."""

    hidden: FloatArray | None
    aux_hidden_states: dict[int, FloatArray]
    readout: Readout | None


def even_split(layers: int, stages: int) -> list[int]:
    """The earlier stages take the remainder, since the last also holds the head."""
    if stages > layers:
        raise InputError(f"The target has {layers} layers, too few for {stages} stages. Ask for at most {layers}.")
    return [layers // stages + (stage < layers % stages) for stage in range(stages)]


def layer_ranges(counts: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]


def stage_input(segment: Segment, inputs: FloatArray | None, layers: range, is_last: bool) -> StageInput:
    """A tap on the border of two stages comes from the earlier, which knows it a cycle sooner."""
    taps = [layer for layer in segment.output_spec.aux_hidden_layers if max(layer - 1, 0) in layers]
    want = (
        replace(segment.output_spec, aux_hidden_layers=taps)
        if is_last
        else OutputSpec(range(len(segment)), hidden_states=True, aux_hidden_layers=taps)
    )
    return StageInput(
        Segment(segment.tokens, segment.positions, segment.slots, segment.context, want, segment.attention_mask), inputs
    )


def to_array(tensor: "Tensor") -> FloatArray:
    return tensor.float().numpy(force=True)
