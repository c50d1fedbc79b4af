"""An MLP speculator with tied stages, exported in the layout that vLLM loads."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from outrider.platform.config import DecoderConfig
from outrider.platform.models.draft.mlp_speculator import EPSILON, token_weight
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingExample
from outrider.tuning.training.distillation import (
    DistillationModule,
    DistillationOptions,
    ScaledEmbedding,
    write_safetensors,
)
from outrider.tuning.training.features import FeatureDataset


@dataclass(frozen=True)
class Options(DistillationOptions):
    """The options of `outrider train mlp-speculator`."""

    heads: int = option(3, "How many tokens are drafted ahead", low=2, high=16)
    width: int | None = option(None, "The speculator's hidden size; by default the target's", low=1, high=32768)


class MlpSpeculatorModule(DistillationModule):
    """A recurrent MLP. It uses the target's embeddings and LM head through trained maps, which the export folds in."""

    def __init__(self, options: Options, config: DecoderConfig, dataset: FeatureDataset) -> None:
        super().__init__(options, config, dataset)
        outer, inner = self.width, options.width or self.width
        self._stages, self.tokens = options.heads, ScaledEmbedding(self.target)
        self.first, self.later = nn.Linear(outer, inner, bias=False), nn.Linear(inner, inner, bias=False)
        self.token_map, self.scorer_map = nn.Linear(outer, inner, bias=False), nn.Linear(inner, outer, bias=False)
        self.gains, self.shifts = nn.Parameter(torch.ones(inner)), nn.Parameter(torch.zeros(inner))

    def draft_hidden_states(self, example: TrainingExample) -> Iterator[Tensor]:
        tokens = self.token_map(self.tokens(example.text.reply[:-1]))
        rows = functional.rms_norm(example.features.final_hidden_states, (self.width,), eps=EPSILON) / math.sqrt(2)
        for stage in range(min(self._stages, len(tokens))):
            mixed = (self.later if stage else self.first)(rows[:-1]) + tokens[stage:]
            rows = functional.gelu(functional.rms_norm(mixed, self.gains.shape, self.gains, EPSILON) + self.shifts)
            yield self.scorer_map(rows)

    @torch.no_grad()
    def export(self, out: Path) -> dict[str, Any]:
        inner, stages, vocab_size = len(self.gains), self._stages, self.target.vocab_size
        tensors = {
            "emb.0.weight": self.token_map(self.tokens(range(vocab_size))) / token_weight(stages, inner),
            "proj.0.weight": self.first.weight,
            "proj.1.weight": self.later.weight,
            "ln.0.weight": self.gains,
            "ln.0.bias": self.shifts,
            "head.0.weight": self.lm_head @ self.scorer_map.weight,
        }
        write_safetensors(out, {f"speculator.{name}": tensor for name, tensor in tensors.items()})
        settings = {
            "model_type": "mlp_speculator",
            "architectures": ["MLPSpeculatorPreTrainedModel"],
            "vocab_size": vocab_size,
            "emb_dim": self.width,
            "inner_dim": inner,
            "n_predict": stages,
            "top_k_tokens_per_head": [max(2, 4 - stage) for stage in range(stages)],  # vLLM checks just its length
            "tie_weights": True,
            "scale_input": True,
        }
        self.write_config(out, settings)
        return {"method": "mlp-speculator", "draft": str(out)}
