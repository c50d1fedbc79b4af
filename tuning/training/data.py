"""Training data: the target's replies, which are kept in text.jsonl, and its hidden states over them."""

import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.engine.client import Job, next_request_id
from outrider.pipelines.engine.outputs import Piece
from outrider.pipelines.engine.request import Request
from outrider.platform.core.errors import InputError
from outrider.platform.sampling.sampler import derive_key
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
class UnansweredPrompt(TrainingText):
    """A text with no reply yet. In on-policy training, the module samples a new reply each time that it is used."""

    max_tokens: int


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


def check_enough_prompts(distinct: Sized) -> None:
    if len(distinct) < 2:
        raise InputError("Training needs at least two different prompts, since one is held out. Give more.")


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


def run_jobs(decoder: Decoder, jobs: Mapping[str, Job], **request_fields: Any) -> Iterator[tuple[TrainingText, Piece]]:
    """Decodes one reply to each job, and yields each text with its last piece as soon as it ends.

    A reply's seed is derived from its key, so it does not depend on which other jobs are run with it.
    """
    keys = {next_request_id(): key for key in jobs}
    seeds = {key: derive_key(params.seed or 0, int(key, 16)) for key, (_, params) in jobs.items()}
    client, inbox = decoder.engine_client(), deque[Piece]()
    client.submit_requests([Request(id, *jobs[key], seeds[key], **request_fields) for id, key in keys.items()], inbox)
    try:
        while keys:
            while not inbox:
                client.run_engine(inbox)
            if (piece := inbox.popleft()).error:
                raise piece.error
            if piece.output:
                prompt, _ = jobs[key := keys.pop(piece.request)]
                yield TrainingText(key, [*prompt, *piece.output.token_ids], len(prompt)), piece
    finally:
        client.abort(keys)


def load_or_generate_texts(
    out: Path,
    jobs: Mapping[str, Job],
    generate: Callable[[dict[str, Job]], Iterable[TrainingText]],
    progress: ProgressCallback,
) -> list[TrainingText]:
    """Returns the jobs' texts in order of key, which is as good as shuffled.

    `generate` is given the jobs that the folder's text.jsonl lacks, and each text is appended as soon as it is yielded.
    A job that it does not answer is left out.
    """
    path = out / "text.jsonl"
    texts = {key: text for key, text in read_texts(path).items() if key in jobs}
    for text in generate({key: job for key, job in jobs.items() if key not in texts}):
        append_text(path, text)
        texts[text.key] = text
        progress("writing the training text", len(texts), len(jobs))
    return [texts[key] for key in sorted(texts)]
