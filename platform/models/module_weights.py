"""A pipeline module's tensors, posing as a small Qwen3 checkpoint so that the native decoder can run them."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig

from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.decoder import decoder_program, head_dim
from outrider.platform.models.head_files import HeadFiles
from outrider.platform.models.head_reader import HeadReader
from outrider.platform.models.weight_files import StoredTensor, WeightFile

_FINAL_NORM, _LAYERS, _STORED_LAYERS = "model.norm.weight", "model.layers.", "spec_layers."
LAYER_SETTINGS = (  # that a trained decoder layer takes from its target's config
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_parameters",
    "max_position_embeddings",
)


class ModuleWeights(Checkpoint):
    def __init__(
        self, name: str, tensors: dict[str, Tensor], target: Checkpoint, layers: int, levels: int, vocabulary: int
    ) -> None:
        self.name, self.window, self.vocabulary = name, target.window, vocabulary
        self._target, self._levels = target, levels
        self.config = AutoConfig.for_model(
            "qwen3",
            **{size: getattr(target.config, size) for size in LAYER_SETTINGS},
            head_dim=head_dim(target.config),
            num_hidden_layers=layers,
            vocab_size=vocabulary,
            tie_word_embeddings=True,  # it has no embedding, and this keeps the decoder from asking for one
        )
        self._reader = HeadReader(HeadFiles(name), target, "spd", {str(key): own for key, own in tensors.items()})
        file = WeightFile(Path(name), name)  # never opened, since `read` takes the tensors that are already here
        self.tensors = {
            key.replace(_STORED_LAYERS, _LAYERS, 1): (StoredTensor(file, key), tuple(own.shape), str(own.dtype))
            for key, own in self._reader.tensors.items()
        }

    @property
    def dtype(self) -> torch.dtype:
        return self._reader.tensors["lm_head.weight"].dtype

    def projections(self) -> list[Tensor]:
        """For each level, the matrix that makes one row of its anchors' states."""
        width, levels = self.config.hidden_size, range(self._levels)
        return [self._take(f"aggr_projs.{level}.weight", width, (level + 1) * width) for level in levels]

    def check_all(self) -> None:
        self.projections()
        decoder_program(self)  # which checks every tensor that it will read
        self._reader.finish()

    def check(self, key: str, *shape: int) -> None:
        if key != _FINAL_NORM:  # which is the target's, whose weights need not have been fetched yet
            self._take(key, *shape)

    def read(self, key: str, *shape: int) -> Tensor:
        if key == _FINAL_NORM:
            return self._target.read(key, *shape)
        return self._take(key, *shape).contiguous()

    def _take(self, key: str, *shape: int) -> Tensor:
        return self._reader.take(key.replace(_LAYERS, _STORED_LAYERS, 1), *shape)
