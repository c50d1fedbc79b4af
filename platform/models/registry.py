"""The registry of native architectures, keyed by `model_type`. Any other model runs through transformers."""

from typing import Any

from outrider.platform.models.architectures.base import Architecture
from outrider.platform.models.architectures.llama import Llama
from outrider.platform.models.architectures.mistral import Mistral
from outrider.platform.models.architectures.qwen2 import Qwen2
from outrider.platform.models.architectures.qwen3 import Qwen3

ARCHITECTURES: dict[str, type[Architecture]] = {cls.model_type: cls for cls in (Llama, Mistral, Qwen2, Qwen3)}
NATIVE_NAMES = " or ".join(", ".join(cls.__name__ for cls in ARCHITECTURES.values()).rsplit(", ", 1))  # for messages
TIED_WEIGHTS = ("model.embed_tokens.weight", "lm_head.weight")  # where they are tied, a file may hold either


def architecture(config: Any) -> Architecture:
    return ARCHITECTURES[config.model_type](config)


def is_native(config: Any) -> bool:
    return config.model_type in ARCHITECTURES and architecture(config).is_supported()


def has_sliding_window(config: Any) -> bool:
    return any(map(architecture(config).sliding_window, range(config.num_hidden_layers)))


def tensor_names(config: Any) -> list[str]:
    """Every tensor that the config calls for. A model type that is not registered is held to Llama's tensors."""
    layer = ARCHITECTURES.get(config.model_type, Llama)(config).layer_tensor_names()
    layers = [f"model.layers.{index}.{name}" for index in range(config.num_hidden_layers) for name in layer]
    return [*TIED_WEIGHTS, *layers, "model.norm.weight"]
