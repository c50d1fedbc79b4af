"""Hands the target's hidden states to a drafter in the same process, without taking them off the device."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from outrider.pipelines.speculative.drafter import HiddenStates
from outrider.platform.core.segments import Readout
from outrider.platform.kv_cache.allocator import SequenceKV

if TYPE_CHECKING:
    from torch import Tensor


class _CopyToHost(NamedTuple):
    layers: list[int]
    start: int  # the position of the first row
    shape: tuple[int, ...]  # layers, rows and width
    fetch: Callable[[], "Tensor"]


class DeviceStates:
    """Selects one sequence's hidden states on the device.

    The prefix cache needs them too, and is in host memory. So each selection starts a copy, which is stored after the
    next pass. That pass has waited for the device by then, and the copy costs no wait of its own.
    """

    def __init__(self, cache: SequenceKV, layers: Sequence[int]) -> None:
        self._cache, self._layers = cache, layers
        self._copy: _CopyToHost | None = None

    def select(self, readout: Readout, start: int, rows: Sequence[int] | None = None) -> list[HiddenStates]:
        """The states of these ascending rows of a pass, or of all its rows, for the positions from `start` on."""
        import torch  # imported late, since listing the methods must not import torch

        from outrider.platform.backends.torch.transfer import copy_to_device_async, copy_to_host_async

        self.store()
        if not (layers := [layer for layer in self._layers if layer in readout.aux_hidden_states]):
            return []
        end = None if rows is None else rows[-1] + 1
        states = torch.stack([readout.aux_hidden_states[layer][:end] for layer in layers])
        if rows is not None and len(rows) != end:
            states = states.index_select(1, copy_to_device_async(np.array(rows, np.int32), states.device))
        self._copy = _CopyToHost(layers, start, states.shape, copy_to_host_async(states.flatten()))
        return [HiddenStates(layer, start, cast(Any, own)) for layer, own in zip(layers, states, strict=True)]

    def store(self) -> None:
        """Gives the last selection to the prefix cache. This waits if its copy is still under way."""
        copy, self._copy = self._copy, None
        if copy:
            for layer, rows in zip(copy.layers, copy.fetch().numpy().reshape(copy.shape), strict=True):
                self._cache.store_hidden_states(layer, copy.start, rows)
