"""Medusa's heads, exported in the layout that vLLM loads."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from outrider.platform.config import DecoderConfig
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingExample
from outrider.tuning.training.distillation import DistillationModule, DistillationOptions, write_safetensors
from outrider.tuning.training.features import FeatureDataset


@dataclass(frozen=True)
class Options(DistillationOptions):
    """The options of `outrider train medusa`."""

    heads: int = option(3, "How many tokens are drafted ahead", low=1, high=16)
    layers: int = option(1, "Residual blocks in each head", low=1, high=16)


class MedusaBlock(nn.Module):
    """A residual block, which starts as the identity on its first `width` inputs."""

    def __init__(self, width: int, inputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, width)
        self.res_connection = nn.Linear(inputs, width) if inputs > width else None
        for weight in self.parameters():
            nn.init.zeros_(weight)
        if self.res_connection:
            nn.init.eye_(self.res_connection.weight)

    def forward(self, rows: Tensor) -> Tensor:
        return (self.res_connection(rows) if self.res_connection else rows) + functional.silu(self.linear(rows))


class MedusaModule(DistillationModule):
    """Independent heads, each of which predicts one draft position from the target's final hidden state."""

    def __init__(self, options: Options, config: DecoderConfig, dataset: FeatureDataset) -> None:
        super().__init__(options, config, dataset)
        self._layers = options.layers
        self.heads = nn.ModuleList(
            nn.Sequential(*(MedusaBlock(self.width, self.width) for _ in range(options.layers)))
            for _ in range(options.heads)
        )

    def draft_hidden_states(self, example: TrainingExample) -> Iterator[Tensor]:
        states = example.features.final_hidden_states
        for ahead, head in zip(range(1, len(states)), self.heads, strict=False):
            yield head(states[:-ahead])

    def export(self, out: Path) -> dict[str, Any]:
        tensors = {"lm_heads.0.weight": self.lm_head}
        for name, tensor in self.heads.state_dict().items():
            head, layer, _, part = name.split(".")
            tensors[f"blocks.{head}.layers.{layer}.{part}"] = tensor
        write_safetensors(out, tensors)
        sizes = {"hidden_size": self.width, "vocab_size": self.target.vocab_size}
        sizes |= {"num_heads": len(self.heads), "num_hidden_layers": self._layers}
        flags = {"medusa_fc_bias": True, "original_lm_head": True}
        self.write_config(out, {"model_type": "medusa", "architectures": ["MedusaModel"], **sizes, **flags})
        return {"method": "medusa", "draft": str(out)}
