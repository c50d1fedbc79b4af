"""What a module learns from: the target's text, and its states over that text.

The target's replies on disk: a JSON line for each, appended as it ends.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from outrider.tuning.training.storage import read_rows


@dataclass(frozen=True)
class TrainingText:
    key: str  # of the prompt, which names the text in every file
    tokens: list[int]  # the prompt, and then the target's reply
    prompt_length: int

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]


@dataclass(frozen=True)
class TargetFeatures:
    """The target never reads its last token, so that has no row."""

    aux_hidden_states: dict[int, Tensor]  # by layer: its input, [tokens - 1, width]
    final_hidden_states: Tensor  # the final normed state that drew each token of the reply, [reply, width]

    def to(self, device: str) -> "TargetFeatures":
        """As float32 on that device."""
        taps = {layer: rows.to(device).float() for layer, rows in self.aux_hidden_states.items()}
        return TargetFeatures(taps, self.final_hidden_states.to(device).float())


@dataclass(frozen=True)
class TrainingExample:
    text: TrainingText
    features: TargetFeatures


def prompt_key(prompt: Sequence[int], max_tokens: int) -> str:
    return hashlib.sha256(repr((list(prompt), max_tokens)).encode()).hexdigest()[:16]


def common_prefix(prompts: Sequence[list[int]]) -> list[int]:
    """The tokens that they all begin with, such as a system message."""
    first, last = min(prompts), max(prompts)
    return first[: next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))]


def tokens_by_frequency(texts: Iterable[list[int]], vocabulary: int) -> Tensor:
    """Every token id. Ties go to the lower id, which in a BPE vocabulary is the commoner token."""
    counts = Counter(token for text in texts for token in text)
    return torch.tensor(sorted(range(vocabulary), key=lambda token: -counts[token]))


FORMAT_VERSION = 1


def read_texts(path: Path) -> dict[str, TrainingText]:
    """By key."""
    texts = read_rows(
        path, FORMAT_VERSION, lambda r: TrainingText(r["key"], r["prompt"] + r["reply"], len(r["prompt"]))
    )
    return {text.key: text for text in texts}


def append_text(path: Path, text: TrainingText) -> None:
    row = {"version": FORMAT_VERSION, "key": text.key, "prompt": text.tokens[: text.prompt_length], "reply": text.reply}
    with path.open("a") as file:
        file.write(json.dumps(row, separators=(",", ":")) + "\n")
