"""SpecBranch's fork predictor, which tells from the target's hidden states how much of a draft will be accepted."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.segments import Readout
from outrider.platform.models.builder import check_native
from outrider.platform.models.embedding import NumpyEmbedding
from outrider.platform.models.predictors.base import SIZE_KEYS, Floats, PredictorFile, mlp_forward

AcceptanceClass = Literal["none", "some", "all"]

ACCEPTANCE_CLASSES: tuple[AcceptanceClass, ...] = ("none", "some", "all")
FILE_NAME = "predictor.safetensors"
_METADATA = {"format": "outrider-fork-predictor", "version": "1"}
_NUM_AUX_LAYERS, _WIDTHS, _DROPOUT = 4, (256, 64, len(ACCEPTANCE_CLASSES)), 0.2


def predictor_layers(target: Checkpoint) -> list[int]:
    """Returns the `aux_hidden_layers` that give the outputs of the target's last layers."""
    check_native(target, "A fork predictor", "Leave the predictor out, and the draft's confidence places the forks.")
    layers = target.config.num_hidden_layers
    return list(range(max(1, layers + 1 - _NUM_AUX_LAYERS), layers + 1))


class ForkFeatures:
    """Builds the network's input, for training and decoding: the last layers' outputs, and the sampled token."""

    def __init__(self, target: Checkpoint) -> None:
        self.aux_layers = predictor_layers(target)
        self.width: int = (len(self.aux_layers) + 1) * target.config.hidden_size
        self._embedding = NumpyEmbedding.of(target)

    def __call__(self, states: Sequence[Floats], tokens: Sequence[int]) -> Floats:
        """`states` has a matrix for each layer. Each part is normalised, as deep hidden states dwarf an embedding."""
        parts = np.stack([*states, self._embedding[tokens]], axis=1)
        return (parts / np.sqrt(np.square(parts).mean(-1, keepdims=True) + 1e-12)).reshape(len(tokens), self.width)


class ForkNetwork(nn.Module):
    """The fork predictor as a torch module, for training."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(nn.Linear, (inputs, *_WIDTHS), _WIDTHS))
        self.dropout = nn.Dropout(_DROPOUT)

    def forward(self, features: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            features = self.dropout(layer(features).relu())
        return last(features)


def predictor_bytes(weights: Mapping[str, Tensor], target: Checkpoint, draft_length: int) -> bytes:
    """Serialises the state dict of a `ForkNetwork` that was trained on drafts of `draft_length` tokens."""
    metadata = _METADATA | {"target": target.name, "draft_length": str(draft_length)}
    metadata |= {size: str(getattr(target.config, size)) for size in SIZE_KEYS}
    return save({key: value.detach().cpu().contiguous() for key, value in weights.items()}, metadata)


class ForkPredictor:
    """A trained fork predictor, checked against the target and run in numpy."""

    def __init__(self, name: str, target: Checkpoint) -> None:
        self.name, self.aux_layers = name, predictor_layers(target)
        file = PredictorFile(name, FILE_NAME, _METADATA, "fork predictor", "specbranch")
        for size in SIZE_KEYS:
            if (found := file.metadata.get(size)) != (expected := str(getattr(target.config, size))):
                raise file.error(
                    f"{name} was trained for {file.metadata.get('target', 'another model')}, and does not fit "
                    f"{target.name}: its {size} is {found}, not {expected}"
                )
        if not (length := file.metadata.get("draft_length", "")).isdecimal():
            raise file.error(f"{name} does not state the draft_length that it learnt from")
        self.draft_length, self._features = int(length), ForkFeatures(target)
        with torch.device("meta"):
            network = ForkNetwork(self._features.width)
        self._layers = file.layers({key: tensor.shape for key, tensor in network.state_dict().items()})

    def __call__(self, readout: Readout, row: int, token: int) -> AcceptanceClass:
        """Predicts how much of the draft after `token` will be accepted. `token` was sampled at `row` of `readout`."""
        states = [readout.aux_hidden_states[n][row : row + 1].float().numpy(force=True) for n in self.aux_layers]
        return ACCEPTANCE_CLASSES[mlp_forward(self._layers, self._features(states, [token])[0]).argmax()]
