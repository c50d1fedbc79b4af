"""Learn2PD's filter: from a block's probabilities, the chance that each of its proposals is already final."""

from collections.abc import Mapping

import numpy as np
from safetensors.numpy import save

from outrider.platform.models.predictors.base import Floats, PredictorFile, mlp_forward

FILE_NAME = "filter.safetensors"
_MARKS = {"format": "outrider-commit-filter", "version": "1"}


def filter_bytes(weights: Mapping[str, Floats], model: str) -> bytes:
    return save(dict(weights), _MARKS | {"model": model})


class CommitFilter:
    def __init__(self, name: str) -> None:
        """Its tensors are those of Linear, ReLU, Linear."""
        file = PredictorFile(name, FILE_NAME, _MARKS, "filter", "learn2pd")
        self.width = width = max(1, np.size(file.tensors.get("0.bias", ())))
        square, row = (width, width), (width,)
        self._layers = file.layers({"0.weight": square, "0.bias": row, "2.weight": square, "2.bias": row})

    def __call__(self, probabilities: Floats) -> Floats:
        return np.exp(-np.logaddexp(0, -mlp_forward(self._layers, probabilities)))
