"""One request's text so far. Stops, length caps, streaming and counters happen here, once, for every method."""

from typing import TYPE_CHECKING, Literal

from outrider.pipelines.engine.outputs import Output, Piece, RoundMetrics
from outrider.pipelines.engine.request import ModelLimits, Pause, PauseChecker, Request, ResumeState
from outrider.platform.core.errors import OutriderError
from outrider.platform.kv_cache.allocator import KVSlotAllocator, SequenceKV
from outrider.platform.sampling.sampler import Sampler
from outrider.platform.text.detokenizer import IncrementalDetokenizer

if TYPE_CHECKING:
    from outrider.pipelines.engine.actions import CommitTokens
    from outrider.platform.text.tokenizer import Tokenizer


class Sequence:
    """Between rounds, `cache` holds every one of `tokens` but the last, which is the next pass's first row."""

    def __init__(self, request: Request, table: KVSlotAllocator, tokenizer: "Tokenizer", room: ModelLimits) -> None:
        params, progress, window, rewrites = (
            request.params,
            request.resume_from or ResumeState(),
            room.max_model_len,
            room.infills,
        )
        self.request, self.cache = request, SequenceKV(table, params.cache_namespace)
        self.tokens = list(request.prompt)
        self.sampler = Sampler.for_request(room.source, len(request.prompt), params, request.seed, request.sample)
        self.stats = progress.stats
        self.finish_reason: Literal["stop", "length"] | None = None
        self.spare_slots = 0  # its share of the free cache, which bounds a draft
        self.needs_short_steps = False  # whether a long step for this sequence would stall other callers' streams
        self.min_slots_to_resume = 0  # that it was found to need, if it had to give way
        self.prefills = True  # whether its schedule reads the prompt into `cache`
        self.max_model_len, self._rewrites = window, rewrites
        self.max_length = 2 * len(request.prompt) if rewrites else min(window, len(request.prompt) + params.max_tokens)
        self.eos_token_ids = frozenset() if params.ignore_eos or rewrites else tokenizer.eos_token_ids
        self._text = IncrementalDetokenizer.for_reply(
            tokenizer, [] if rewrites else request.prompt, params.stop_strings
        )
        pause = request.pause or Pause()
        self._step = len(request.prompt) + pause.start  # where it starts
        self.max_length = min(self.max_length, self._step + (pause.max_tokens or self.max_length))
        self.tokens += (earlier := progress.tokens[: pause.start])
        self._pacer = PauseChecker(pause, tokenizer.decode, self.tokens)
        self._pieces = [self._text.extend(earlier), *map(self._append, progress.tokens[pause.start :])]
        self._logprobs = list(progress.logprobs)
        self.prompt_logprobs = list(progress.prompt_logprobs)
        self._has_prompt_logprobs = bool(progress.prompt_logprobs)  # from another sample of the same prompt
        self.due = 0.0  # when it arrives, and from then on when it last committed
        self.peak_slots = 0  # slots held since then
        self._admitted_at: float | None = None
        self._first_token_at: float | None = None
        self._counted = self.stats.drafted, self.stats.draft_s  # at the last commit

    @property
    def num_remaining_tokens(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether the prompt's log-probabilities must still be computed."""
        return self._owes_prompt_logprobs and not self._has_prompt_logprobs

    @property
    def _owes_prompt_logprobs(self) -> bool:
        return self.request.params.prompt_logprobs is not None and not self.num_output_tokens

    def admit(self, now: float) -> None:
        if self.needs_prompt_logprobs:  # a reused prefix would come without them
            self.prompt_logprobs = []
        else:
            self.cache.reuse_prefix(self.tokens[:-1])
        if self._admitted_at is None and not self.num_output_tokens:
            self._admitted_at, self.stats.cached_tokens = now, len(self.cache)

    def record_wait(self, seconds: float, for_draft: bool) -> None:
        if for_draft:
            self.stats.draft_s += seconds
        elif self.num_output_tokens:
            self.stats.verify_s += seconds

    def release(self) -> None:
        self.cache.cache_prefix(self.tokens)
        self.cache.truncate(0)

    def commit(self, action: "CommitTokens", now: float) -> Piece:
        """Takes tokens up to the first that ends the reply."""
        stats, start = self.stats, len(self.tokens)
        scored = self.prompt_logprobs if self._owes_prompt_logprobs else None
        if self._first_token_at is None:
            self._first_token_at = now - stats.decode_s
        if not self.num_output_tokens and self._admitted_at is not None:
            stats.prefill_s = now - self._admitted_at
        text, seen = "", 0
        for seen, token in enumerate(action.tokens, 1):
            pauses = (
                action.token_stats
                and len(self.tokens) > self._step
                and self._pacer.ends_before(action.token_stats[seen - 1])
            )
            text += self._finish("length") if pauses else self._append(token)
            if self.finish_reason:
                break
        if action.finish_reason and not self.finish_reason:
            text += self._finish(action.finish_reason)
        kept = self.tokens[start:]
        logprobs, accepted = action.logprobs[: len(kept)], min(action.accepted, len(kept))
        self._pieces.append(text)
        self._logprobs += logprobs
        stats.target_passes += action.passes
        stats.accepted += accepted
        stats.decode_s = now - self._first_token_at
        drafted, draft_s = stats.drafted - self._counted[0], stats.draft_s - self._counted[1]
        beat = RoundMetrics(
            self.due, now, len(kept), drafted, accepted, action.copied, draft_s, self.peak_slots, action.forced
        )
        self.due, self.peak_slots, self._counted = now, 0, (stats.drafted, stats.draft_s)
        id, sample, odds = self.request.id, self.request.sample, action.token_stats[:seen]
        return Piece(id, text, kept, sample, self._output(), None, logprobs, beat, scored, token_stats=odds)

    def _append(self, token: int) -> str:
        if token < 0:
            self.sampler.metadata(self.tokens)  # which raises if the fault is the grammar's
            raise OutriderError(
                f"The model's logits were not finite after {len(self.tokens)} tokens. "
                "Its weights are damaged, or it overflows in this dtype: try float32."
            )
        self.tokens.append(token)
        ended = token in self.eos_token_ids
        text = "" if ended else self._text.push(token)
        pauses = len(self.tokens) > self._step and self._pacer.ends_after(token)
        if ended or self._text.stopped or pauses or not self.num_remaining_tokens:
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
