"""Hydra's heads, exported in their authors' layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.models.architectures.base import head_dim
from outrider.platform.models.draft.hydra import FILE_NAME, PREFIX, block_name, lm_head_name
from outrider.platform.models.draft.spd import LAYER_SETTINGS
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingExample
from outrider.tuning.training.distillation import DistillationModule, ScaledEmbedding, as_bfloat16
from outrider.tuning.training.features import FeatureDataset
from outrider.tuning.training.storage import save_atomically
from outrider.tuning.training.tasks.multi_head import medusa


@dataclass(frozen=True)
class Options(medusa.Options):
    """The options of `outrider train hydra`."""

    learning_rate: float = option(1e-3, "The peak learning rate, which decays linearly to zero", low=0, high=10)
    prefix: bool = option(False, "First take the target's states through a decoder layer, as Hydra++ does")


class HydraModule(DistillationModule):
    """Medusa-style heads that also read the embeddings of the tokens drafted before them."""

    gains: Tensor  # of the target's final norm

    def __init__(self, options: Options, config: DecoderConfig, dataset: FeatureDataset) -> None:
        super().__init__(options, config, dataset)
        width, self._layers = self.width, options.layers
        self.register_buffer("gains", self.target.read("model.norm.weight", width).float(), persistent=False)
        self.tokens, self.prefix = ScaledEmbedding(self.target), _prefix(self.target) if options.prefix else None
        # The authors' loader has one set of weights for all of a head's blocks after the first.
        self.heads = nn.ModuleList(
            nn.Sequential(
                medusa.MedusaBlock(width, (head + 2) * width),
                *[medusa.MedusaBlock(width, width)] * (options.layers - 1),
            )
            for head in range(options.heads)
        )

    def draft_hidden_states(self, example: TrainingExample) -> Iterator[Tensor]:
        states, tokens = example.features.final_hidden_states, self.tokens(example.text.reply)
        if self.prefix:
            outputs = example.features.aux_hidden_states[self.target.num_layers]
            normed = functional.rms_norm(outputs, self.gains.shape, self.gains, self.target.config.rms_norm_eps)
            states = self.prefix(inputs_embeds=normed[None], use_cache=False).last_hidden_state[0, -len(states) :]
        for ahead, head in zip(range(1, len(states)), self.heads, strict=False):
            count = len(states) - ahead
            yield head(torch.cat((states[:count], *(tokens[place : place + count] for place in range(ahead))), 1))

    def export(self, out: Path) -> dict[str, Any]:
        prefixed, tensors = bool(self.prefix), {}
        for name, tensor in self.heads.state_dict().items():
            head, layer, part = name.split(".", 2)
            if tensor.shape[-1] > self.width:
                tensor = torch.cat((tensor[:, : self.width], self.tokens.scale * tensor[:, self.width :]), 1)
            tensors[f"{block_name(int(head), int(layer), prefixed)}.{part}"] = tensor
        if self.prefix:
            tensors |= {PREFIX + name: own for name, own in self.prefix.state_dict().items() if "embed_" not in name}
        lm_head = as_bfloat16(
            {"weight": self.lm_head, "bias": torch.zeros(len(self.lm_head))}
        )  # the file holds it once
        lm_heads = {
            f"{lm_head_name(i, prefixed)}.{part}": lm_head[part] for i in range(len(self.heads)) for part in lm_head
        }
        save_atomically(as_bfloat16(tensors) | lm_heads, out / FILE_NAME)
        sizes = {"hydra_num_heads": len(self.heads), "hydra_num_layers": self._layers, "hidden_state_offset": 0}
        self.write_config(
            out, {"hydra_head_arch": "prefix-mlp" if prefixed else "mlp", "grounded_heads": True, **sizes}
        )
        return {"method": "hydra", "draft": str(out)}


def _prefix(target: Checkpoint) -> nn.Module:
    sizes = {size: getattr(target.config, size) for size in LAYER_SETTINGS} | {"head_dim": head_dim(target.config)}
    config = transformers.AutoConfig.for_model("llama", **sizes, num_hidden_layers=1, vocab_size=3)
    model = transformers.AutoModel.from_config(config)
    model.embed_tokens.requires_grad_(False)
    return model
