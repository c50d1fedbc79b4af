"""A head's tensors and its target's vocabulary, posing as a stock model so that any back end can run them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.weight_files import TensorHeaders
from outrider.platform.core.errors import InputError
from outrider.platform.models.embedding import NumpyEmbedding

EMBEDDING_PREFIX, LM_HEAD_PREFIX = "table.", "lm_head."


class CompositeCheckpoint(Checkpoint, ABC):
    """It takes hidden rows, not tokens. No file is opened until a tensor is asked for, and none is copied."""

    def __init__(
        self, name: str, config: Any, target: Checkpoint, prefixes: Mapping[str, str], own: Callable[[], TensorHeaders]
    ) -> None:
        """`prefixes` say how the stock names begin among the `own` tensors. What they leave out is not part of it.

        Unless it has its own, the TABLE and the HEAD are the target's.
        """
        config.tie_word_embeddings = True  # which keeps a decoder from asking for an embedding
        self.name, self.config, self.revision, self.denoiser_spec, self.is_oracle = name, config, None, None, False
        self.vocab_size, self.num_layers, self.max_model_len = (
            config.vocab_size,
            config.num_hidden_layers,
            target.max_model_len,
        )
        self.target, self.folder, self._prefixes, self._own = target, target.folder, dict(prefixes), own
        self._lora, self._fp8_blocks, self._stored_name = None, target._fp8_blocks, self._renamed

    @cached_property
    def tensors(self) -> TensorHeaders:
        stored, tensors = self._own(), TensorHeaders()
        for stock, prefix in sorted(self._prefixes.items(), key=lambda pair: -len(pair[1])):
            tensors |= _moved(stored, prefix, stock)
            stored = {key: header for key, header in stored.items() if not key.startswith(prefix)}
        for stock in (EMBEDDING_PREFIX, LM_HEAD_PREFIX):
            if f"{stock}weight" not in tensors:
                self._prefixes[stock] = _vocabulary_prefix(self.target, stock)
                tensors |= _moved(self.target.tensors, self._prefixes[stock], stock)
        return tensors

    @abstractmethod
    def check_all(self) -> None:
        """Refuses a tensor that is missing or does not fit, from the files' headers."""

    @property
    def weight_bytes(self) -> int:
        """As if all were held in its main type. The table stays in its file."""
        shapes = [shape for key, (_, shape, _) in self.tensors.items() if not key.startswith(EMBEDDING_PREFIX)]
        return sum(map(math.prod, shapes)) * self.dtype.itemsize

    def embedding(self) -> NumpyEmbedding:
        return NumpyEmbedding(self.read(f"{EMBEDDING_PREFIX}weight", self.target.vocab_size, self.config.hidden_size))

    def raw(self, key: str) -> Tensor:
        """Of any shape and type."""
        if key not in self.tensors:
            raise self.tensor_mismatch_error(key)
        return self._view(key)

    def _renamed(self, key: str) -> str:
        stock = max((stock for stock in self._prefixes if key.startswith(stock)), key=len, default="")
        return self._prefixes.get(stock, "") + key.removeprefix(stock)


def _moved(stored: TensorHeaders, prefix: str, stock: str) -> TensorHeaders:
    return {stock + key.removeprefix(prefix): header for key, header in stored.items() if key.startswith(prefix)}


def _vocabulary_prefix(target: Checkpoint, stock: str) -> str:
    """A model with a vision tower keeps its own deeper down. Of two tied tensors, a file may hold either."""
    ends = ["embed_tokens.weight", "lm_head.weight"][:: 1 if stock == EMBEDDING_PREFIX else -1]
    for end in ends if getattr(target.config.get_text_config(), "tie_word_embeddings", False) else ends[:1]:
        if key := min((key for key in target.tensors if key.endswith(end)), key=len, default=None):
            return key.removesuffix("weight")
    raise InputError(f"{target.name} has no {ends[0]} to share with a head. Use a draft model.")
