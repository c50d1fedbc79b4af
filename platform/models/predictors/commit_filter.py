"""Learn2PD's filter, which predicts for each position of a block whether its proposed token is already final."""

from collections.abc import Mapping

import numpy as np
from safetensors.numpy import save

from outrider.platform.models.predictors.base import Floats, PredictorFile, mlp_forward

FILE_NAME = "filter.safetensors"
_METADATA = {"format": "outrider-commit-filter", "version": "1"}


def filter_bytes(weights: Mapping[str, Floats], model: str) -> bytes:
    return save(dict(weights), _METADATA | {"model": model})


class CommitFilter:
    """A two-layer MLP from the probabilities of a block's proposed tokens to a confidence that each is final."""

    def __init__(self, name: str) -> None:
        file = PredictorFile(name, FILE_NAME, _METADATA, "filter", "learn2pd")
        self.width = width = max(1, np.size(file.tensors.get("0.bias", ())))
        square, row = (width, width), (width,)
        self._layers = file.layers({"0.weight": square, "0.bias": row, "2.weight": square, "2.bias": row})

    def __call__(self, probs: Floats) -> Floats:
        return np.exp(-np.logaddexp(0, -mlp_forward(self._layers, probs)))
