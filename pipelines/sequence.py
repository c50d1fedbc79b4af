"""One request's text so far. Stops, length caps, streaming and counters happen here, once, for every method."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from outrider.pipelines.outputs import Beat, Output, Piece, Stats, TokenLogprob
from outrider.pipelines.pause import Pacer, Pause
from outrider.platform.cache import SlotTable, Span
from outrider.platform.errors import InputError, OutriderError
from outrider.platform.models.source import ModelSource
from outrider.platform.requests.limits import context_overflow
from outrider.platform.sampling import Sampler, SamplingParams
from outrider.platform.text import TextStream

if TYPE_CHECKING:
    from outrider.pipelines.actions import Commit
    from outrider.platform.tokenizer import Tokenizer


class Room(NamedTuple):
    """All that the engine must know of the target."""

    source: ModelSource
    vocabulary: int
    window: int
    slots: int
    rewrites: bool = False  # whether a reply is its prompt with the masks filled


@dataclass
class Progress:
    """What a caller has been given of a reply, which is all that another engine needs to go on with it."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)


@dataclass(frozen=True)
class Request:
    id: int
    prompt: list[int]
    params: SamplingParams
    seed: int
    sample: int = 0
    delay: float = 0.0  # seconds from its submission to its arrival
    resumes: Progress | None = None
    pause: Pause | None = None  # at which it ends early, as if by length
    weighs: bool = False  # whether its pieces carry odds


def check_request(prompt: list[int], params: SamplingParams, vocabulary: int, window: int) -> None:
    if not prompt:
        raise InputError("The prompt is empty. Give at least one token.")
    if len(prompt) >= window:
        raise context_overflow(window, len(prompt))
    for where, ids in (("The prompt", prompt), ("logit_bias", params.logit_bias or ())):
        if (stray := next((id for id in ids if not 0 <= id < vocabulary), None)) is not None:
            problem = f"{where} has the token id {stray}, but this model's ids run from 0 to {vocabulary - 1}."
            raise InputError(problem, key=() if ids is prompt else (where,))


class Sequence:
    """Between rounds, `cache` holds every one of `tokens` but the last, which is the next pass's first row."""

    def __init__(self, request: Request, table: SlotTable, tokenizer: "Tokenizer", room: Room) -> None:
        params, progress, window, rewrites = request.params, request.resumes or Progress(), room.window, room.rewrites
        self.request, self.cache = request, Span(table, params.cache_kind)
        self.tokens = list(request.prompt)
        self.sampler = Sampler.of(room.source, len(request.prompt), params, request.seed, request.sample)
        self.stats = progress.stats
        self.finish_reason: Literal["stop", "length"] | None = None
        self.spare_slots = 0  # its share of the free cache, which bounds a draft
        self.needs_short_steps = False  # whether a long step for this sequence would stall other callers' streams
        self.least_slots = 0  # that it was found to need, if it had to give way
        self.prefills = True  # whether its schedule reads the prompt into `cache`
        self.window, self._rewrites = window, rewrites
        self.limit = 2 * len(request.prompt) if rewrites else min(window, len(request.prompt) + params.max_tokens)
        self.end_ids = frozenset() if params.ignore_eos or rewrites else tokenizer.end_ids
        self._text = TextStream.for_reply(tokenizer, [] if rewrites else request.prompt, params.stops)
        pause = request.pause or Pause()
        self._step = len(request.prompt) + pause.start  # where it starts
        self.limit = min(self.limit, self._step + (pause.max_tokens or self.limit))
        self.tokens += (earlier := progress.tokens[: pause.start])
        self._pacer = Pacer(pause, tokenizer.decode, self.tokens)
        self._pieces = [self._text.extend(earlier), *map(self._append, progress.tokens[pause.start :])]
        self._logprobs = list(progress.logprobs)
        self.prompt_logprobs = list(progress.prompt_logprobs)
        self._has_prompt_logprobs = bool(progress.prompt_logprobs)  # from another sample of the same prompt
        self.due = 0.0  # when it arrives, and from then on when it last committed
        self.widest = 0  # slots held since then
        self._admitted_at: float | None = None
        self._first_token_at: float | None = None
        self._counted = self.stats.drafted, self.stats.draft_s  # at the last commit

    @property
    def remaining(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def scores_prompt(self) -> bool:
        """Whether the prompt's log-probabilities must still be computed."""
        return self._owes_prompt_logprobs and not self._has_prompt_logprobs

    @property
    def _owes_prompt_logprobs(self) -> bool:
        return self.request.params.prompt_logprobs is not None and not self.generated

    def admit(self, now: float) -> None:
        if self.scores_prompt:  # a reused prefix would come without them
            self.prompt_logprobs = []
        else:
            self.cache.reuse(self.tokens[:-1])
        if self._admitted_at is None and not self.generated:
            self._admitted_at, self.stats.cached_tokens = now, len(self.cache)

    def waited(self, seconds: float, for_draft: bool) -> None:
        if for_draft:
            self.stats.draft_s += seconds
        elif self.generated:
            self.stats.verify_s += seconds

    def release(self) -> None:
        self.cache.seal(self.tokens)
        self.cache.crop(0)

    def commit(self, action: "Commit", now: float) -> Piece:
        """Takes tokens up to the first that ends the reply."""
        stats, start = self.stats, len(self.tokens)
        scored = self.prompt_logprobs if self._owes_prompt_logprobs else None
        if self._first_token_at is None:
            self._first_token_at = now - stats.decode_s
        if not self.generated and self._admitted_at is not None:
            stats.prefill_s = now - self._admitted_at
        text, seen = "", 0
        for seen, token in enumerate(action.tokens, 1):
            pauses = action.odds and len(self.tokens) > self._step and self._pacer.ends_before(action.odds[seen - 1])
            text += self._finish("length") if pauses else self._append(token)
            if self.finish_reason:
                break
        if action.ends and not self.finish_reason:
            text += self._finish(action.ends)
        kept = self.tokens[start:]
        logprobs, accepted = action.logprobs[: len(kept)], min(action.accepted, len(kept))
        self._pieces.append(text)
        self._logprobs += logprobs
        stats.target_passes += action.passes
        stats.accepted += accepted
        stats.decode_s = now - self._first_token_at
        drafted, draft_s = stats.drafted - self._counted[0], stats.draft_s - self._counted[1]
        beat = Beat(self.due, now, len(kept), drafted, accepted, action.copied, draft_s, self.widest, action.forced)
        self.due, self.widest, self._counted = now, 0, (stats.drafted, stats.draft_s)
        id, sample, odds = self.request.id, self.request.sample, action.odds[:seen]
        return Piece(id, text, kept, sample, self._output(), None, logprobs, beat, scored, odds=odds)

    def _append(self, token: int) -> str:
        if token < 0:
            self.sampler.draw(self.tokens)  # which raises if the fault is the grammar's
            raise OutriderError(
                f"The model's logits were not finite after {len(self.tokens)} tokens. "
                "Its weights are damaged, or it overflows in this dtype: try float32."
            )
        self.tokens.append(token)
        ended = token in self.end_ids
        text = "" if ended else self._text.push(token)
        pauses = len(self.tokens) > self._step and self._pacer.ends_after(token)
        if ended or self._text.stopped or pauses or not self.remaining:
            text += self._finish("stop" if ended or self._rewrites else "length")
        return text

    def _finish(self, reason: Literal["stop", "length"]) -> str:
        text = self._text.flush()
        self.finish_reason = "stop" if self._text.stopped else reason
        return text

    def _output(self) -> Output | None:
        if not self.finish_reason:
            return None
        request = self.request
        return Output(
            text="".join(self._pieces),
            token_ids=self.tokens[len(request.prompt) :],
            finish_reason=self.finish_reason,
            stats=self.stats,
            prompt_tokens=len(request.prompt),
            seed=request.seed,
            sample=request.sample,
            logprobs=None if request.params.logprobs is None else self._logprobs,
            prompt_logprobs=None if request.params.prompt_logprobs is None else self.prompt_logprobs,
        )
