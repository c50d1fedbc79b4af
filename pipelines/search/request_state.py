"""The state of one request's search: its coroutine, its reply so far, and its usage counters."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import cast

from outrider.pipelines.engine.actions import CommitTokens
from outrider.pipelines.engine.outputs import Output, Piece, Stats
from outrider.pipelines.engine.request import Request, ResumeState
from outrider.pipelines.engine.sequence import Sequence
from outrider.pipelines.search.generator import PARTIAL_CHARACTER
from outrider.pipelines.search.search import GenerateOp, LogprobOp, Path, ScoreOp, Search, Searching, SearchStep
from outrider.platform.core.errors import OutriderError
from outrider.platform.models.reward.scorer import ScorerOutput

_COUNTERS = ("steps", "kept_draft_tokens", "discarded_tokens", "reward_calls", "reward_tokens")
_FLOP_COUNTERS = ("target_flops", "draft_flops", "reward_flops")


@dataclass(eq=False)
class StepRequest:
    """A request for one step of a search, which an engine is generating."""

    parent: "SearchRequestState"
    op: GenerateOp
    passes: int  # the longest chain of target passes that preceded this step
    pieces: list[Piece] = field(default_factory=list)


class SearchRequestState:
    """Runs one search's coroutine, hands it the results of its operations, and commits the steps that it settles."""

    def __init__(self, reply: Sequence, search: Search, coroutine: Searching[Path], token_stats: bool) -> None:
        self.reply, self.search, self.step_requests = reply, search, dict[int, StepRequest]()
        self.coroutine, self._token_stats = coroutine, token_stats
        self._num_committed_steps = 0
        reply.stats = search.stats
        for name in _COUNTERS + _FLOP_COUNTERS:
            search.stats.count(name, 0)

    def advance(self, now: Callable[[], float]) -> Piece | None:
        """Runs the coroutine until it must wait. Returns the newly settled steps as a piece of the reply."""
        final: Path | None = None
        try:
            while all(pending.value is not None for pending in self.search.awaited):
                self.search.awaited = list(next(self.coroutine))
        except StopIteration as done:
            final = cast(Path, done.value)
            assert final.steps[: len(self.search.settled)] == self.search.settled, "a settled step was withdrawn"
        steps = (final.steps if final else self.search.settled)[self._num_committed_steps :]
        if final is None and not steps:
            return None
        self._num_committed_steps += len(steps)
        tokens = [id for step in steps for id in step.ids["target"]]
        stats = self.search.stats
        stats.count("steps", len(steps))
        stats.count("discarded_tokens", -sum(map(len, steps)))
        stats.count("kept_draft_tokens", sum(len(step) for step in steps if step.generator == "draft"))
        logprobs = [each for step in steps for each in step.logprobs]
        finish_reason = (final.finish or "length") if final else None
        return self.reply.commit(CommitTokens(tokens, 0, logprobs, passes=0, finish_reason=finish_reason), now())

    def make_step_request(self, id: int, op: GenerateOp) -> Request:
        """The request resumes the path's reply, so that penalties, stop strings and grammars see the whole reply."""
        parent, ids = self.reply.request, op.path.ids(op.generator)
        prompt, pause = self.search.prompts[op.generator], replace(op.pause, start=len(ids))
        if isinstance(op, LogprobOp):
            return Request(id, prompt + ids, op.params, parent.seed)
        return Request(id, prompt, op.params, parent.seed, op.stream, 0, ResumeState(ids), pause, self._token_stats)

    def finish_step(self, request: StepRequest, output: Output) -> None:
        op, pieces = request.op, request.pieces
        if isinstance(op, LogprobOp):
            scored = (output.prompt_logprobs or [])[len(self.search.prompts["target"]) - 1 :]
            op.pending.value = [each.logprob for each in scored]
            return
        ids = [id for piece in pieces for id in piece.token_ids]
        token_stats = [each for piece in pieces for each in piece.token_stats]
        stopped = output.finish_reason == "stop"
        text = (output.text if stopped else output.text.rstrip(PARTIAL_CHARACTER))[len(op.path.text) :]
        text, ids_by_role = self.search.retokenize_step(op.path, op.generator, ids, text, stopped)
        logprobs, length = [each for piece in pieces for each in piece.logprobs], len(ids_by_role[op.generator])
        next_entropy = token_stats[length].entropy if len(token_stats) > length else None
        step = SearchStep(op.generator, text, ids_by_role, token_stats[:length], logprobs, next_entropy)
        op.pending.value = self.search.add_step(op, step, stopped)

    def finish_score(self, op: ScoreOp, score: ScorerOutput | OutriderError) -> None:
        if isinstance(score, OutriderError):
            raise score
        op.pending.value, stats = self.search.combine_rewards(score.rewards), self.search.stats
        stats.count("reward_calls")
        stats.count("reward_tokens", score.tokens)
        stats.count("reward_flops", round(score.flops))

    def record_usage(self, request: StepRequest, used: Stats, drafter_flops: float) -> None:
        """Counts a step's cost, whether or not the step is kept. `drafter_flops` are those of the target's drafter."""
        stats, role = self.search.stats, request.op.generator
        stats.count("discarded_tokens", sum(len(piece.token_ids) for piece in request.pieces))
        stats.count(f"{role}_tokens", used.target_tokens)
        stats.count(f"{role}_flops", round(used.target_tokens * self.search.generators[role].flops_per_token))
        if role == "target":
            stats.target_passes = max(stats.target_passes, request.passes + used.target_passes)
            stats.count("draft_flops", round(used.draft_tokens * drafter_flops))
            for name in ("drafted", "accepted", "draft_tokens", "preemptions"):
                stats.count(name, used[name])
