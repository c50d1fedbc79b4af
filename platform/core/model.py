"""The one interface that every back end gives to a model."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Sequence
from typing import TYPE_CHECKING

from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import DeviceChain, Int32Array, PendingTokens, Readout, Segment

if TYPE_CHECKING:
    from torch import Tensor

    from outrider.platform.profiling.cost import CostTable

KVExchange = Generator["Tensor", "tuple[Int32Array, Tensor] | None", list[Readout]]


class Model(ABC):
    """Weights and KV storage on one device. Who owns which slot is the business of a `cache.SlotTable`."""

    vocab_size: int  # rows of the embedding table, padding included
    max_model_len: int  # the most positions that it can attend over
    num_kv_slots: int  # slots of KV storage
    weight_bytes: int  # read by one decode step
    slot_bytes: int
    description: str  # the back end, the weights' type and the threads: all that sets its speed besides its shape
    simulated_cost: "CostTable | None" = None  # of a stand-in, which is not to be timed
    rolls_out = False  # whether it has `roll_out`, which gains only where the host must wait for a device

    @abstractmethod
    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        """One pass over a flat batch: prefill, a decode step, a tree, a block and a stage are all this call."""

    def run_with_kv_exchange(self, segments: Sequence[Segment]) -> KVExchange:
        """`run`, in step with other devices. It returns what `run` does, and may be abandoned at any layer.

        At each layer, before attention, it yields the keys and values that it has just stored: a CPU tensor with a row
        for each slot of the segments. It is sent the others' slots and entries of that layer, or None, and stores them.
        """
        raise InputError(
            f"This model ({self.description}) cannot share a pass with other devices. "
            "Use one device, or a model that runs on the c or torch back end."
        )

    def without_sublayers(self, sublayers: Collection[int]) -> "Model":
        """The same weights and cache, run without these sublayers: 2n is layer n's attention, and 2n + 1 its MLP."""
        raise InputError(f"This model ({self.description}) cannot skip sublayers. Use backend: c, or backend: torch.")

    def launch_chains(self, rollouts: Sequence[DeviceChain]) -> list[PendingTokens]:
        """Starts them together, and returns each one's tokens without waiting for the device."""
        raise NotImplementedError

    def _refuse_attention(self, segments: Sequence[Segment]) -> None:
        if any(segment.output_spec.attention_layers for segment in segments):
            raise InputError(
                f"This model ({self.description}) cannot report its attention weights. "
                "Use a model that runs on the c or torch back end."
            )

    @abstractmethod
    def export_kv(self, slots: Int32Array) -> "Tensor":
        """A copy of what these slots hold, a row for each."""

    @abstractmethod
    def import_kv(self, slots: Int32Array, entries: "Tensor") -> None:
        """Writes what `export` gave, here or on another instance of the same model and back end."""
