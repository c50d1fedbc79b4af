"""PARD's adaptation (An et al.): after a token of the reply, a run of mask tokens learns the tokens that follow."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.models.builder import check_native
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingExample, TrainingText
from outrider.tuning.training.feature_task import WeightedMean
from outrider.tuning.training.features import FeatureDataset
from outrider.tuning.training.tasks.draft_model.base import DraftModelModule, FineTuningOptions


@dataclass(frozen=True)
class Options(FineTuningOptions):
    """The options of `outrider train pard`."""

    learning_rate: float = option(1e-4, "The peak learning rate, which decays linearly to zero", low=0, high=10)
    draft_length: int = option(8, "Tokens drafted in one pass", low=2, high=64)
    retention: float = option(0.7, "The share of runs of masks that are kept at each further depth", low=0, high=1)
    min_retention: float = option(0.2, "The least share of runs that is kept at any depth", low=0, high=1)
    mask_token: int | None = option(None, "The mask token's id; by default one that no text has", low=0)


class PardRows(NamedTuple):
    """The rows of a training pass: first the text's own tokens, and then the mask tokens."""

    origins: Tensor  # the position of the last real token that a row sees
    depths: Tensor  # how many positions a row lies beyond its origin

    @property
    def positions(self) -> Tensor:
        return self.origins + self.depths

    def visible(self) -> Tensor:
        """A row sees the real tokens up to its origin, and its own run of masks up to itself."""
        real = (self.depths == 0) & (self.origins <= self.origins[:, None])
        return real | ((self.origins == self.origins[:, None]) & (self.depths <= self.depths[:, None]))


def conditional_drop(first: int, length: int, options: Options) -> PardRows:
    """Runs start at `first` or later. A mask stays only if the one before it did, so that each sees a whole run."""
    origins, starts = [torch.arange(length)], first + torch.randperm(length - first)
    for depth in range(1, options.draft_length):
        kept = starts[: int(len(starts) * max(options.retention**depth, options.min_retention))]
        origins.append(kept[kept + depth < length])
    return PardRows(torch.cat(origins), torch.cat([torch.full_like(own, depth) for depth, own in enumerate(origins)]))


def check_target(options: Options, target: Checkpoint) -> tuple[int, ...]:
    if (options.mask_token or 0) >= target.vocab_size:
        raise InputError(f"mask_token must be below {target.vocab_size:,}, the size of the vocabulary.")
    return ()


class PardModule(DraftModelModule):
    """A draft model that learns to predict several tokens in one pass, from a run of mask tokens."""

    def __init__(self, options: Options, config: DecoderConfig, dataset: FeatureDataset) -> None:
        super().__init__(options, config, dataset)
        check_native(self.source, "pard", "Name one of those with --draft.")
        given = getattr(self.source.config, "pard_token", None) if options.mask_token is None else options.mask_token
        self._options, self._mask = options, _spare_token(self.source, dataset.texts) if given is None else given
        if not 0 <= self._mask < self.source.vocab_size:
            raise InputError(f"{self.source.name} has no token {self._mask}. Set mask_token to one that it has.")

    def loss(self, example: TrainingExample) -> tuple[Tensor, int]:
        logits, labels, _ = self._predict(example.text)
        return functional.cross_entropy(logits, labels, reduction="sum"), len(labels)

    def evaluate(self, example: TrainingExample) -> dict[str, WeightedMean]:
        logits, labels, depths = self._predict(example.text)
        hits = [(logits.argmax(-1) == labels)[depths == depth] for depth in range(self._options.draft_length)]
        return {f"agreement_at_{place}": WeightedMean(int(own.sum()), len(own)) for place, own in enumerate(hits, 1)}

    def export(self, out: Path) -> dict[str, Any]:
        self.model.config.update({"pard_token": self._mask, "spd_type": "pard"})
        self.save(out)
        return {"method": "pard", "draft": str(out), "options": {"draft_length": self._options.draft_length}}

    def _predict(self, text: TrainingText) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, labels and depths, of the rows that predict the reply."""
        tokens, first = self.input_ids(text), text.prompt_length - 1
        if len(tokens) <= text.prompt_length:
            return torch.empty(0, 1, device=self.device), tokens[:0], tokens[:0]
        rows = PardRows(*(part.to(self.device) for part in conditional_drop(first, len(tokens) - 1, self._options)))
        bias = torch.where(rows.visible(), 0.0, -torch.inf)
        fed = tokens[rows.origins].masked_fill(rows.depths > 0, self._mask)
        logits = self.logits(fed, first, attention_mask=bias[None, None], position_ids=rows.positions[None])
        return logits, tokens[rows.positions[first:] + 1], rows.depths[first:]


def _spare_token(draft: Checkpoint, texts: list[TrainingText]) -> int:
    """The last id that no text has. A reserved token is better than a word."""
    taken = {token for text in texts for token in text.tokens} | draft.eos_token_ids
    added = set(draft.hf_tokenizer.get_added_vocab().values()) if draft.hf_tokenizer is not None else set()
    return max(range(draft.vocab_size), key=lambda id: (id not in taken, id in added, id))
