"""The MLP speculator, as IBM publishes it and as vLLM loads it.

Each stage computes `gelu(norm(projection(previous hidden state) + weight * embedding(last token)))`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from outrider.platform.backends.loader import ModelPlan
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.segments import Int32Array
from outrider.platform.models.builder import check_native
from outrider.platform.models.draft.head import HeadFiles, HeadReader, LinearWeights
from outrider.platform.models.draft.layers import Floats, LinearLoader, rms_norm
from outrider.platform.models.draft.multi_head import MultiHead, MultiHeadModel
from outrider.platform.models.embedding import NumpyEmbedding
from outrider.platform.settings.schema import Checked, option

EPSILON = 1e-6
_ERFC = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)  # Abramowitz and Stegun, 7.1.26


class MlpSpeculatorStage(NamedTuple):
    """The tensors of one stage, which drafts one token."""

    embedding: Tensor
    projection: LinearWeights
    norm_weight: Tensor
    norm_bias: Tensor
    lm_head: LinearWeights


@dataclass(frozen=True)
class MlpSpeculatorWeights:
    """The stages, and whether the first normalises the target's hidden state."""

    stages: list[MlpSpeculatorStage]
    scale_input: bool


def token_weight(stages: int, width: int) -> float:
    """The weight of a token's embedding. It leaves the target's hidden state half of the last stage's variance."""
    kept = 0.5 ** (1 / stages)
    return math.sqrt((1 - kept) / kept * width / 2)


class MlpSpeculatorModel(MultiHeadModel):
    """The model of an MLP speculator. Each stage is a head that starts from the stage before."""

    recurrent = True

    def __init__(self, weights: MlpSpeculatorWeights, target: Checkpoint, plan: ModelPlan) -> None:
        loader, stages = LinearLoader(target, plan), weights.stages
        self._stages = [
            (NumpyEmbedding(table), loader.load(projection), norm_weight.float().numpy(), norm_bias.float().numpy())
            for table, projection, norm_weight, norm_bias, _ in stages
        ]
        self._scale_input = weights.scale_input
        self._token_weight = token_weight(len(stages), len(stages[0].norm_weight))
        super().__init__(target, plan, loader, [stage.lm_head for stage in stages])

    def step(self, head: int, hidden_states: Floats, paths: Int32Array) -> Floats:
        embedding, projection, norm_weight, norm_bias = self._stages[head]
        if self._scale_input and not head:
            hidden_states = rms_norm(hidden_states, EPSILON) / np.float32(math.sqrt(2))
        mixed = projection(hidden_states) + np.float32(self._token_weight) * embedding[paths[:, -1].tolist()]
        return _gelu(rms_norm(mixed, EPSILON) * norm_weight + norm_bias)


def _gelu(x: Floats) -> Floats:
    """numpy has no error function, so this uses an approximation that is within 2e-7."""
    size = np.abs(x)
    near: Floats = np.reciprocal(1 + 0.3275911 / math.sqrt(2) * size, dtype=np.float32)
    tail = np.zeros_like(x)
    for coefficient in _ERFC:
        tail += np.float32(coefficient)
        tail *= near
    tail *= np.exp(-size * size / 2)
    return (np.maximum(x, 0) - size * tail / 2).astype(np.float32, copy=False)


@dataclass(frozen=True)
class _Settings(Checked):
    n_predict: int = option(3, "Stages", low=1, high=256)
    inner_dim: int = option(0, "The width of a stage. 0 means the target's", low=0)
    tie_weights: bool = False
    scale_input: bool = False


class MlpSpeculatorHead(MultiHead):
    """An MLP speculator."""

    description = "an MLP speculator"
    num_layers = 0

    def __init__(self, files: HeadFiles, target: Checkpoint) -> None:
        super().__init__(files, target)
        check_native(target, "mlp-speculator")
        stages = self._weights().stages
        matrices = [(stage.projection.weight, stage.lm_head.weight, stage.embedding) for stage in stages]
        self._set_sizes((matrix for stage in matrices for matrix in stage), matrices[0][:2])

    @classmethod
    def matches(cls, files: HeadFiles, target: Checkpoint) -> bool:
        return files.config.get("model_type") == "mlp_speculator"

    def load(self, plan: ModelPlan) -> MlpSpeculatorModel:
        return MlpSpeculatorModel(self._weights(), self.target, plan)

    def _weights(self) -> MlpSpeculatorWeights:
        tensors = {key.removeprefix("speculator."): tensor for key, tensor in self.files.tensors().items()}
        reader = HeadReader(self.files, self.target, "mlp-speculator", tensors)
        settings, vocab_size, outer = reader.settings(_Settings), self.target.vocab_size, self.target.config.hidden_size
        width = settings.inner_dim or outer

        def stage(index: int) -> MlpSpeculatorStage:
            """The first projection is never tied, since it reads the target's width."""
            stored, projection = (0, min(index, 1)) if settings.tie_weights else (index, index)
            return MlpSpeculatorStage(
                embedding=reader.take(f"emb.{stored}.weight", vocab_size, width),
                projection=LinearWeights(reader.take(f"proj.{projection}.weight", width, width if index else outer)),
                norm_weight=reader.take(f"ln.{stored}.weight", width),
                norm_bias=reader.take(f"ln.{stored}.bias", width),
                lm_head=LinearWeights(reader.take(f"head.{stored}.weight", vocab_size, width)),
            )

        stages = [stage(index) for index in range(settings.n_predict)]
        reader.check_all_used(r"(emb|proj|head|ln)\.\d+\.weight|ln\.\d+\.bias" if settings.tie_weights else "")
        return MlpSpeculatorWeights(stages, settings.scale_input)
