"""Where a step of a reply ends, for a search that writes replies a step at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.pipelines.engine.outputs import Stats, TokenLogprob, TokenStats
from outrider.platform.checkpoints.source import ModelSource
from outrider.platform.core.errors import InputError
from outrider.platform.requests.limits import context_overflow_error
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.text.detokenizer import IncrementalDetokenizer


class ModelLimits(NamedTuple):
    """All that the engine must know of the target."""

    source: ModelSource
    vocab_size: int
    max_model_len: int
    num_kv_slots: int
    infills: bool = False  # whether a reply is its prompt with the masks filled


@dataclass
class ResumeState:
    """What a caller has been given of a reply, which is all that another engine needs to go on with it."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)


@dataclass(frozen=True)
class Pause:
    """The first of these to be met ends the step. With none, it goes on to the reply's end."""

    marks: tuple[str, ...] = ()  # after the token that completes one of these texts. Leading blanks do not count
    max_tokens: int | None = None
    entropy: float | None = None  # before a token, other than the first, that has at least so much
    num_candidates: int = 1  # how many tokens to rank for its first place
    start: int = 0  # tokens of the reply that came before the step


@dataclass(frozen=True)
class Request:
    id: int
    prompt: list[int]
    params: SamplingParams
    seed: int
    sample: int = 0
    delay: float = 0.0  # seconds from its submission to its arrival
    resume_from: ResumeState | None = None
    pause: Pause | None = None  # at which it ends early, as if by length
    return_token_stats: bool = False  # whether its pieces carry `token_stats`
    # If given, even empty, the request is decoded plainly, and its last piece carries `hidden_states` of these layers.
    aux_hidden_layers: Sequence[int] | None = None


def validate_request(prompt: list[int], params: SamplingParams, vocabulary: int, window: int) -> None:
    if not prompt:
        raise InputError("The prompt is empty. Give at least one token.")
    if len(prompt) >= window:
        raise context_overflow_error(window, len(prompt))
    for where, ids in (("The prompt", prompt), ("logit_bias", params.logit_bias or ())):
        if (stray := next((id for id in ids if not 0 <= id < vocabulary), None)) is not None:
            problem = f"{where} has the token id {stray}, but this model's ids run from 0 to {vocabulary - 1}."
            raise InputError(problem, key=() if ids is prompt else (where,))


class PauseChecker:
    def __init__(self, pause: Pause, decode: Callable[[Sequence[int]], str], before: Sequence[int]) -> None:
        self._pause, self._decode = pause, decode
        self._text = IncrementalDetokenizer(decode, before, pause.marks) if pause.marks else None
        self._has_begun = False

    def ends_before(self, odds: TokenStats) -> bool:
        return self._pause.entropy is not None and odds.entropy >= self._pause.entropy

    def ends_after(self, token: int) -> bool:
        if not self._text:
            return False
        self._has_begun = self._has_begun or bool(self._decode([token]).strip())
        if self._has_begun:
            self._text.push(token)
        return self._text.stopped
