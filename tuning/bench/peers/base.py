"""The interface of a peer engine."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from outrider.platform.core.errors import OutriderError

LOG_HEADING = "Its log ends:"  # in the message of a peer's failure, before the last lines of its log


@dataclass(frozen=True)
class PeerConfig:
    """The settings that a peer shares with outrider in a comparison."""

    model: Path  # a local folder, or a GGUF file
    draft: Path | None
    threads: int
    device: str
    draft_quantization: str | None  # "int8" or "int4"
    end_ids: tuple[int, ...]
    max_model_len: int  # the most tokens in any prompt and its reply together
    # A time of `time.monotonic`, at which converting the weights or starting `llama-server` is given up.
    deadline: float | None = None


@dataclass(frozen=True)
class PeerOutput:
    """A peer's reply to one request, with its timings."""

    token_ids: list[int]  # including the end token
    prefill_s: float  # until the first token, including a draft model's prefill
    decode_s: float  # from the first token to the last
    target_passes: int | None  # the prefill counts as one pass


class Peer(Protocol):
    """Another engine. It decodes greedily, one request at a time, and does no work and keeps no cache in between."""

    variants: list[str]
    notes: dict[str, str]  # the version and settings of each variant, which are stored with the results

    def decode(self, variant: str, prompt: list[int], max_tokens: int) -> PeerOutput: ...

    def close(self) -> None: ...


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - time.monotonic())


def peer_timeout(peer: str, purpose: str) -> OutriderError:
    fix = "Give more --minutes, or run `outrider bench --peers` once, which caches the converted weights"
    return OutriderError(f"{peer} could not {purpose} in the time left. {fix}.")


def peer_failure(peer: str, purpose: str, log: str) -> OutriderError:
    last_lines = "\n".join(log.strip().splitlines()[-6:])
    return OutriderError(f"{peer} could not {purpose}. {LOG_HEADING}\n{last_lines}")
