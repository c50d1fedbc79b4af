"""Medusa's heads, as their authors save them (alone, or inside a whole model) and as vLLM loads them."""

from dataclasses import dataclass
from typing import Literal

import torch

from outrider.pipelines.heads.stepped import SteppedHead
from outrider.platform.loading import ModelPlan
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.decoder import check_native
from outrider.platform.models.head_files import HeadFiles
from outrider.platform.models.head_reader import HeadReader, Linear, token_ids
from outrider.platform.models.repository import WEIGHT_FILES
from outrider.platform.models.residual_heads import Block, ResidualHeads, ResidualWeights
from outrider.platform.schema import Checked, option

_OWN_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")


@dataclass(frozen=True)
class _Settings(Checked):
    """Heads and layers are counted from the tensors, since published configs miscount them."""

    original_lm_head: bool = False
    truncated_vocab_size: int | None = option(None, "Tokens in token_map", low=1)
    logit_scale: Literal[1] = 1


class MedusaHead(SteppedHead):
    kind = "a set of Medusa heads"
    layers = 0

    def __init__(self, files: HeadFiles, target: Checkpoint) -> None:
        super().__init__(files, target)
        check_native(target, "medusa")
        weights = self._weights()
        borrowed = torch.empty(target.vocabulary, target.config.hidden_size, dtype=torch.bfloat16, device="meta")
        scorers = [scorer.weight for scorer in weights.scorers or [Linear(borrowed)]]
        matrices = [[block.inner.weight for block in blocks] for blocks in weights.blocks]
        self._weigh([*scorers, *(matrix for own in matrices for matrix in own)], [scorers[0], *matrices[0]])

    @classmethod
    def recognises(cls, files: HeadFiles, target: Checkpoint) -> bool:
        return files.config.get("model_type") == "medusa" or "medusa_num_heads" in files.config

    def load(self, plan: ModelPlan) -> ResidualHeads:
        return ResidualHeads(self._weights(), self.target, plan)

    def _weights(self) -> ResidualWeights:
        stored = self.files.tensors(*_OWN_FILES, *WEIGHT_FILES)
        inside = {key: tensor for key, tensor in stored.items() if key.startswith("medusa_head.")}
        reader = HeadReader(self.files, self.target, "medusa", inside or stored, _usual_name)
        weights = self._as_vllm(reader) if "blocks.0.layers.0.weight" in reader else self._as_authors(reader)
        reader.finish(unused="token_map")
        return weights

    def _as_authors(self, reader: HeadReader) -> ResidualWeights:
        blocks = self._blocks(reader, "{}.{}.linear")
        names = [f"{head}.{len(own)}" for head, own in enumerate(blocks)]
        if f"{names[0]}.weight" not in reader:  # the first trainer kept the target's
            return ResidualWeights(blocks, None)
        shape = self.target.vocabulary, self.target.config.hidden_size
        return ResidualWeights(blocks, [reader.linear(name, *shape) for name in names])

    def _as_vllm(self, reader: HeadReader) -> ResidualWeights:
        settings, blocks = reader.settings(_Settings), self._blocks(reader, "blocks.{}.layers.{}")
        names = [f"lm_heads.{head}.weight" for head in range(len(blocks))]
        if settings.original_lm_head:
            names = ["lm_head.weight" if "lm_head.weight" in reader else names[0]] * len(blocks)
        whole, width = self.target.vocabulary, self.target.config.hidden_size
        if (size := settings.truncated_vocab_size or whole) >= whole:
            return ResidualWeights(blocks, [Linear(reader.take(name, whole, width)) for name in names])

        if (ids := token_ids(reader.tensors.get("token_map"), size, whole)) is None:
            raise reader.misfit(f"tensor token_map must hold {size} different token ids below {whole}")
        ids, order = ids.sort()
        is_cut = names[0] in reader and reader.tensors[names[0]].shape[:1] == (size,)
        cut = {name: reader.take(name, size if is_cut else whole, width)[order if is_cut else ids] for name in {*names}}
        return ResidualWeights(blocks, [Linear(cut[name]) for name in names], ids.tolist())

    def _blocks(self, reader: HeadReader, name: str) -> list[list[Block]]:
        """`name` has a place for the head, and one for the layer."""
        heads, layers = (reader.count(f"{name}.weight".format(*fixed)) for fixed in (("{}", 0), (0, "{}")))
        width = self.target.config.hidden_size
        return [[Block(reader.linear(name.format(i, j), width, width)) for j in range(layers)] for i in range(heads)]


def _usual_name(name: str) -> str:
    return name.removeprefix("medusa_head.").removeprefix("medusa_heads.")
