"""The token embedding in numpy, for the C back end and the small networks that run beside it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.models.builder import embedding_table


class NumpyEmbedding:
    """Looks rows up in the mapped file with numpy: a torch call would wake threads that compete with C's."""

    def __init__(self, table: torch.Tensor) -> None:
        self._bfloat16 = table.dtype == torch.bfloat16
        self._table = (table.view(torch.uint16) if self._bfloat16 else table).numpy()

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "NumpyEmbedding":
        return cls(embedding_table(checkpoint))

    def __getitem__(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        rows = self._table.take(tokens, axis=0)
        if self._bfloat16:
            return (rows.astype(np.uint32) << 16).view(np.float32)
        return rows.astype(np.float32, copy=False)
