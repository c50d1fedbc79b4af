"""The reward head, which turns a model's final hidden state into a reward between 0 and 1."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.models.builder import lm_head_name
from outrider.platform.models.predictors.base import Floats


@dataclass(frozen=True)
class RewardHead:
    """Linear layers with ReLUs between them. The reward is the softmax mass of the `good` outputs against the `bad`."""

    good: Sequence[int]
    bad: Sequence[int] = ()  # if empty, the reward is the sigmoid of the good output
    layers: Sequence[tuple[str, int]] = ()  # each layer's name and width. If empty, the LM head is used

    @property
    def outputs(self) -> list[int]:
        return [*self.good, *self.bad]

    def weights(self, checkpoint: Checkpoint) -> list[tuple[Floats, Floats]]:
        """Each layer's matrix and bias. The last layer keeps only the rows of `outputs`, never a whole vocabulary."""
        shapes = self.layers or [(lm_head_name(checkpoint).removesuffix(".weight"), checkpoint.vocab_size)]
        layers, inputs = [], checkpoint.config.get_text_config().hidden_size
        for index, (name, width) in enumerate(shapes, 1):
            rows = self.outputs if index == len(shapes) else list(range(width))
            matrix = checkpoint.read(f"{name}.weight", width, inputs)[rows].float().numpy()
            bias = np.zeros(len(rows), np.float32)
            if f"{name}.bias" in checkpoint.tensors:
                bias = checkpoint.read(f"{name}.bias", width)[rows].float().numpy()
            layers.append((matrix, bias))
            inputs = width
        return layers

    def reward(self, logits: Floats) -> float:
        """The reward for the logits of `outputs`, or NaN if any logit is not finite."""
        if not np.isfinite(logits).all():
            return np.nan
        good, bad = np.split(logits.astype(np.float64), [len(self.good)])
        margin = np.logaddexp.reduce(good) - (np.logaddexp.reduce(bad) if self.bad else 0)
        return float(np.exp(-np.logaddexp(0, -margin)))
