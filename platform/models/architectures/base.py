"""The interface between an architecture and `builder.py`, which puts the architecture's layers into a `Program`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from outrider.platform.models.ops import Op

if TYPE_CHECKING:
    from outrider.platform.models.weight_loader import LayerLoader


class Architecture(ABC):
    """A decoder-only transformer with the given transformers config, described by the operations of one layer."""

    model_type: ClassVar[str]  # as config.json has it

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def is_supported(self) -> bool:
        """Whether the operations can express this config. If not, the model runs through transformers."""

    @abstractmethod
    def layer_tensor_names(self) -> list[str]:
        """The tensors of one layer, without the prefix `model.layers.N.`."""

    @abstractmethod
    def attention(self, layer: "LayerLoader") -> Iterator[Op]:
        """The attention sublayer, which reads HIDDEN and adds its result to HIDDEN."""

    @abstractmethod
    def mlp(self, layer: "LayerLoader") -> Iterator[Op]:
        """The MLP sublayer, which reads HIDDEN and adds its result to HIDDEN."""

    def sliding_window(self, layer: int) -> int | None:
        """How many of the latest tokens this layer attends to, or None for all of them."""
        return None


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
