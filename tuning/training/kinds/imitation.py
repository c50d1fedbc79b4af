"""The base of kinds whose rows are scored by the target's own frozen head, and taught its distribution."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor
from torch.nn import functional

from outrider.pipelines.heads.head import FORMAT_VERSION
from outrider.platform.config import DecoderConfig
from outrider.platform.files import write_atomically
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.decoder import head_name
from outrider.platform.schema import option
from outrider.tuning.training.corpus import Corpus
from outrider.tuning.training.example import Example, commonest_first
from outrider.tuning.training.kind import Learner, Mean, TrainingOptions

_NEGATIVES = 256  # random tokens in each softmax, which keep the rare ones' logits in check
_DECAY = 0.8  # of the loss, for each place further on


@dataclass(frozen=True)
class ImitationOptions(TrainingOptions):
    batch: int = option(4, "Texts in a step, over all the workers", low=1)
    candidates: int = option(2048, "Frequent tokens in the loss's softmax, beside each text's own", low=1)
    sharpness: float = option(1.5, "The target's logits are multiplied by this in the loss", low=0.01, high=100)


class Imitator(Learner):
    scorer: Tensor  # the target's head
    common: Tensor  # token ids

    def __init__(self, options: ImitationOptions, config: DecoderConfig, corpus: Corpus) -> None:
        super().__init__()
        self.target = target = Checkpoint(config.model_source)
        self.width, self._sharpness = target.config.hidden_size, options.sharpness
        ranked = commonest_first((text.reply for text in corpus.texts), target.vocabulary)
        self.register_buffer("common", ranked[: options.candidates], persistent=False)
        scorer = target.read(head_name(target), target.vocabulary, self.width)
        self.register_buffer("scorer", scorer.float(), persistent=False)

    @abstractmethod
    def guesses(self, example: Example) -> Iterator[Tensor]:
        """For each place further on, the rows that guess the reply's last tokens, one for each."""

    def loss(self, example: Example) -> tuple[Tensor, int]:
        own, others = self.common.new_tensor(example.text.tokens), torch.randint(len(self.scorer), (_NEGATIVES,))
        scorer = self.scorer[torch.cat((self.common, own, others.to(own.device))).unique()]
        theirs = (self._sharpness * example.features.hidden @ scorer.T).softmax(-1)
        total = theirs.new_zeros(())
        for place, rows in enumerate(self.guesses(example)):
            total = total + _DECAY**place * functional.cross_entropy(
                rows @ scorer.T, theirs[-len(rows) :], reduction="sum"
            )
        return total, len(theirs) - 1

    def score(self, example: Example) -> dict[str, Mean]:
        reply = self.common.new_tensor(example.text.reply)
        hits = [(rows @ self.scorer.T).argmax(-1) == reply[-len(rows) :] for rows in self.guesses(example)]
        return {f"accuracy_{place}": Mean(int(own.sum()), len(own)) for place, own in enumerate(hits, 1)}

    def write_config(self, out: Path, settings: Mapping[str, Any]) -> None:
        shared = {"outrider_format": FORMAT_VERSION, "base_model_name_or_path": self.target.name, "dtype": "bfloat16"}
        write_atomically(out / "config.json", json.dumps({**settings, **shared}, indent=2) + "\n")


def stored(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", torch.bfloat16).contiguous() for name, tensor in tensors.items()}


def write_safetensors(out: Path, tensors: Mapping[str, Tensor]) -> None:
    write_atomically(out / "model.safetensors", save(stored(tensors), {"format": "pt"}))
