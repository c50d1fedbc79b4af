"""Training data: the target's replies, which are kept in text.jsonl, and its hidden states over them."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from outrider.pipelines.engine.client import Job
from outrider.tuning.progress import ProgressCallback
from outrider.tuning.training.storage import append_row, read_rows

FORMAT_VERSION = 1  # of each line of text.jsonl


@dataclass(frozen=True)
class TrainingText:
    """A prompt and the target's reply to it."""

    key: str  # a hash of the prompt, which names the text in every file
    tokens: list[int]  # the prompt, and then the reply
    prompt_length: int

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]


@dataclass(frozen=True)
class TargetFeatures:
    """The target's hidden states over a text. The last token has no row, since the target never reads it."""

    aux_hidden_states: dict[int, Tensor]  # each chosen layer's input, [tokens - 1, hidden_size]
    final_hidden_states: Tensor  # the normed state from which each reply token was sampled, [reply, hidden_size]

    def to(self, device: str) -> "TargetFeatures":
        """Returns the states as float32 on that device."""
        aux = {layer: rows.to(device).float() for layer, rows in self.aux_hidden_states.items()}
        return TargetFeatures(aux, self.final_hidden_states.to(device).float())


@dataclass(frozen=True)
class TrainingExample:
    """A text with the target's hidden states over it."""

    text: TrainingText
    features: TargetFeatures


def prompt_key(prompt: Sequence[int], max_tokens: int) -> str:
    return hashlib.sha256(repr((list(prompt), max_tokens)).encode()).hexdigest()[:16]


def num_held_out(wanted: int, total: int) -> int:
    """The `held_out` option, limited to a fifth of the data. At least one item is always held out."""
    return max(1, min(wanted, total // 5))


def common_prefix(prompts: Sequence[list[int]]) -> list[int]:
    """The tokens that every prompt begins with, such as a system message."""
    first, last = min(prompts), max(prompts)
    return first[: next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))]


def tokens_by_frequency(texts: Iterable[list[int]], vocab_size: int) -> Tensor:
    """Every token id, commonest first. Ties go to the lower id, which in a BPE vocabulary is the commoner token."""
    counts = Counter(token for text in texts for token in text)
    return torch.tensor(sorted(range(vocab_size), key=lambda token: -counts[token]))


def read_texts(path: Path) -> dict[str, TrainingText]:
    """Returns the texts of a text.jsonl, by key."""
    texts = read_rows(
        path, FORMAT_VERSION, lambda row: TrainingText(row["key"], row["prompt"] + row["reply"], len(row["prompt"]))
    )
    return {text.key: text for text in texts}


def append_text(path: Path, text: TrainingText) -> None:
    row = {"key": text.key, "prompt": text.tokens[: text.prompt_length], "reply": text.reply}
    append_row(path, FORMAT_VERSION, row, separators=(",", ":"))


def load_or_generate_texts(
    out: Path,
    jobs: Mapping[str, Job],
    generate: Callable[[dict[str, Job]], Iterable[TrainingText]],
    progress: ProgressCallback,
) -> list[TrainingText]:
    """Returns each job's text in order of key, which is as good as shuffled.

    `generate` is given the jobs that the folder's text.jsonl lacks, and each text is appended as soon as it is yielded.
    """
    path = out / "text.jsonl"
    texts = {key: text for key, text in read_texts(path).items() if key in jobs}
    for text in generate({key: job for key, job in jobs.items() if key not in texts}):
        append_text(path, text)
        texts[text.key] = text
        progress("writing the training text", len(texts), len(jobs))
    return [texts[key] for key in sorted(texts)]
