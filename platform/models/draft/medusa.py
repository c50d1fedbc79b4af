"""The heads of Medusa and Hydra: blocks of `skip(x) + silu(inner(x))`, and then a scorer.

Medusa's read the target's state alone. Hydra's are grounded: the embeddings of the path lie beside that state.

Medusa's heads, as their authors save them (alone, or inside a whole model) and as vLLM loads them.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch

from outrider.platform.backends.loader import ModelPlan, load_program, weight_format
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.repository import WEIGHT_FILES
from outrider.platform.core.segments import Int32Array
from outrider.platform.models.builder import check_native, decoder_program, lm_head_name
from outrider.platform.models.draft.head import HeadFiles, HeadReader, LinearWeights, reduced_token_ids
from outrider.platform.models.draft.layers import AdapterLayers, Floats, LinearLoader
from outrider.platform.models.draft.multi_head import MultiHead, MultiHeadModel
from outrider.platform.models.embedding import NumpyEmbedding
from outrider.platform.settings.schema import Checked, option


class ResidualBlockWeights(NamedTuple):
    inner: LinearWeights
    skip: LinearWeights | None = None  # None is the identity


@dataclass(frozen=True)
class MedusaWeights:
    blocks: list[list[ResidualBlockWeights]]  # of each head
    lm_heads: list[LinearWeights] | None  # None if every head uses the target's
    token_ids: list[int] | None = None  # ascending, if the scorers have only some tokens
    reads_tokens: bool = False
    prefix: AdapterLayers | None = None


class MedusaModel(MultiHeadModel):
    def __init__(self, weights: MedusaWeights, target: Checkpoint, plan: ModelPlan) -> None:
        products, self.reads_tokens, self._embedding = (
            LinearLoader(target, plan),
            weights.reads_tokens,
            NumpyEmbedding.of(target),
        )
        self._blocks = [
            [(products.load(inner), products.load(skip) if skip else None) for inner, skip in blocks]
            for blocks in weights.blocks
        ]
        if weights.prefix:
            program = weights.prefix.program(decoder_program(target, range(0)))
            self.prefix = load_program(program, plan, weight_format(target, plan))
        shape = target.vocab_size, target.config.hidden_size
        scorers = weights.lm_heads or [LinearWeights(target.read(lm_head_name(target), *shape))] * len(self._blocks)
        super().__init__(target, plan, products, scorers, weights.token_ids)

    def step(self, head: int, states: Floats, paths: Int32Array) -> Floats:
        rows = states
        if self.reads_tokens:
            rows = np.concatenate((states, self._embedding[paths.ravel().tolist()].reshape(len(states), -1)), 1)
        for inner, skip in self._blocks[head]:
            rows = (skip(rows) if skip else rows) + _silu(inner(rows))
        return rows


def _silu(x: Floats) -> Floats:
    return x / 2 * (1 + np.tanh(x / 2))  # which, unlike an exponential, cannot overflow


_OWN_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")


@dataclass(frozen=True)
class _Settings(Checked):
    """Heads and layers are counted from the tensors, since published configs miscount them."""

    original_lm_head: bool = False
    truncated_vocab_size: int | None = option(None, "Tokens in token_map", low=1)
    logit_scale: Literal[1] = 1


class MedusaHead(MultiHead):
    description = "a set of Medusa heads"
    num_layers = 0

    def __init__(self, files: HeadFiles, target: Checkpoint) -> None:
        super().__init__(files, target)
        check_native(target, "medusa")
        weights = self._weights()
        borrowed = torch.empty(target.vocab_size, target.config.hidden_size, dtype=torch.bfloat16, device="meta")
        scorers = [scorer.weight for scorer in weights.lm_heads or [LinearWeights(borrowed)]]
        matrices = [[block.inner.weight for block in blocks] for blocks in weights.blocks]
        self._weigh([*scorers, *(matrix for own in matrices for matrix in own)], [scorers[0], *matrices[0]])

    @classmethod
    def matches(cls, files: HeadFiles, target: Checkpoint) -> bool:
        return files.config.get("model_type") == "medusa" or "medusa_num_heads" in files.config

    def load(self, plan: ModelPlan) -> MedusaModel:
        return MedusaModel(self._weights(), self.target, plan)

    def _weights(self) -> MedusaWeights:
        stored = self.files.tensors(*_OWN_FILES, *WEIGHT_FILES)
        inside = {key: tensor for key, tensor in stored.items() if key.startswith("medusa_head.")}
        reader = HeadReader(self.files, self.target, "medusa", inside or stored, _usual_name)
        weights = self._as_vllm(reader) if "blocks.0.layers.0.weight" in reader else self._as_authors(reader)
        reader.check_all_used(unused="token_map")
        return weights

    def _as_authors(self, reader: HeadReader) -> MedusaWeights:
        blocks = self._blocks(reader, "{}.{}.linear")
        names = [f"{head}.{len(own)}" for head, own in enumerate(blocks)]
        if f"{names[0]}.weight" not in reader:  # the first trainer kept the target's
            return MedusaWeights(blocks, None)
        shape = self.target.vocab_size, self.target.config.hidden_size
        return MedusaWeights(blocks, [reader.linear(name, *shape) for name in names])

    def _as_vllm(self, reader: HeadReader) -> MedusaWeights:
        settings, blocks = reader.settings(_Settings), self._blocks(reader, "blocks.{}.layers.{}")
        names = [f"lm_heads.{head}.weight" for head in range(len(blocks))]
        if settings.original_lm_head:
            names = ["lm_head.weight" if "lm_head.weight" in reader else names[0]] * len(blocks)
        whole, width = self.target.vocab_size, self.target.config.hidden_size
        if (size := settings.truncated_vocab_size or whole) >= whole:
            return MedusaWeights(blocks, [LinearWeights(reader.take(name, whole, width)) for name in names])

        if (ids := reduced_token_ids(reader.tensors.get("token_map"), size, whole)) is None:
            raise reader.mismatch_error(f"tensor token_map must hold {size} different token ids below {whole}")
        ids, order = ids.sort()
        is_cut = names[0] in reader and reader.tensors[names[0]].shape[:1] == (size,)
        cut = {name: reader.take(name, size if is_cut else whole, width)[order if is_cut else ids] for name in {*names}}
        return MedusaWeights(blocks, [LinearWeights(cut[name]) for name in names], ids.tolist())

    def _blocks(self, reader: HeadReader, name: str) -> list[list[ResidualBlockWeights]]:
        """`name` has a place for the head, and one for the layer."""
        heads, layers = (reader.count(f"{name}.weight".format(*fixed)) for fixed in (("{}", 0), (0, "{}")))
        width = self.target.config.hidden_size
        return [
            [ResidualBlockWeights(reader.linear(name.format(i, j), width, width)) for j in range(layers)]
            for i in range(heads)
        ]


def _usual_name(name: str) -> str:
    return name.removeprefix("medusa_head.").removeprefix("medusa_heads.")
