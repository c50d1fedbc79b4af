"""What every peer is given, and what it gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class PeerConfig:
    """What a comparison holds equal. `model` and `draft` are local checkpoint folders."""

    model: Path
    draft: Path | None
    threads: int
    device: str
    draft_quantization: str | None  # "int8" or "int4"
    end_ids: tuple[int, ...]
    max_model_len: int  # the longest prompt with its reply


@dataclass(frozen=True)
class PeerOutput:
    token_ids: list[int]  # with the end token
    prefill_s: float  # until the first token; a drafter's pass over the prompt belongs here
    decode_s: float  # from the first token to the last
    target_passes: int | None  # the prompt's counts as one


class Peer(Protocol):
    """An engine that decodes greedily, one request at a time, and neither works nor remembers between them."""

    variants: list[str]
    notes: dict[str, str]  # by variant: the version and settings, for the record

    def decode(self, variant: str, prompt: list[int], max_tokens: int) -> PeerOutput: ...

    def close(self) -> None: ...
