"""One request's search: its coroutine, its reply so far, and its bill."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

from outrider.pipelines.engine.actions import CommitTokens
from outrider.pipelines.engine.outputs import Output, Piece, Stats, TokenStats
from outrider.pipelines.engine.request import Request, ResumeState
from outrider.pipelines.engine.sequence import Sequence
from outrider.pipelines.search.generator import GeneratorInfo
from outrider.pipelines.search.path import GeneratorRole, Path, SearchStep
from outrider.pipelines.search.search import GenerateOp, LogprobOp, PendingResult, ScoreOp, Search, Searching
from outrider.platform.core.errors import OutriderError
from outrider.platform.models.reward.scorer import ScorerOutput

_BROKEN = "\ufffd"
_COUNTERS = (
    *("steps", "kept_draft_tokens", "discarded_tokens", "reward_calls", "reward_tokens"),
    *("target_flops", "draft_flops", "reward_flops"),
)


@dataclass(eq=False)
class StepRequest:
    """A step that an engine is writing."""

    parent: "SearchRequestState"
    op: GenerateOp
    passes: int  # of the target, one after another, that came before it
    pieces: list[Piece] = field(default_factory=list)


class SearchRequestState:
    def __init__(
        self,
        reply: Sequence,
        search: Search,
        steps: Searching[Path],
        voices: dict[GeneratorRole, GeneratorInfo],
        weighs: bool,
    ) -> None:
        self.reply, self.search, self.step_requests = reply, search, dict[int, StepRequest]()
        self._steps, self._voices, self._weighs = steps, voices, weighs
        self._awaited: list[PendingResult[Any]] = []
        self._committed = 0  # steps
        reply.stats = search.stats
        for name in _COUNTERS:
            search.stats.count(name, 0)

    def advance(self, now: Callable[[], float]) -> Piece | None:
        """Runs the search as far as it can go. Returns what it settled."""
        final: Path | None = None
        try:
            while all(pending.value is not None for pending in self._awaited):
                self._awaited = list(next(self._steps))
        except StopIteration as done:
            final = cast(Path, done.value)
            assert final.steps[: len(self.search.settled)] == self.search.settled, "a settled step was withdrawn"
        steps = (final.steps if final else self.search.settled)[self._committed :]
        if final is None and not steps:
            return None
        self._committed += len(steps)
        tokens = [id for step in steps for id in step.ids["target"]]
        stats = self.search.stats
        stats.count("steps", len(steps))
        stats.count("discarded_tokens", -sum(map(len, steps)))
        stats.count("kept_draft_tokens", sum(len(step) for step in steps if step.generator == "draft"))
        logprobs = [each for step in steps for each in step.logprobs]
        action = CommitTokens(
            tokens, 0, logprobs, passes=0, finish_reason=(final.finish or "length") if final else None
        )
        return self.reply.commit(action, now())

    def make_step_request(self, id: int, order: GenerateOp) -> Request:
        """It resumes the reply, so penalties, stops and grammars see all of it."""
        own, ids = self.reply.request, order.path.ids(order.generator)
        prompt, pause = self.search.prompts[order.generator], replace(order.pause, start=len(ids))
        if isinstance(order, LogprobOp):
            return Request(id, prompt + ids, order.params, own.seed)
        return Request(id, prompt, order.params, own.seed, order.stream, 0, ResumeState(ids), pause, self._weighs)

    def finish_step(self, child: StepRequest, output: Output) -> None:
        order, pieces = child.op, child.pieces
        if isinstance(order, LogprobOp):
            scored = (output.prompt_logprobs or [])[len(self.search.prompts["target"]) - 1 :]
            order.pending.value = [each.logprob for each in scored]
            return
        ids, odds = [id for p in pieces for id in p.token_ids], [each for p in pieces for each in p.token_stats]
        stopped = output.finish_reason == "stop"
        text = (output.text if stopped else output.text.rstrip(_BROKEN))[len(order.path.text) :]
        text, told = self.search.retokenize_step(order.path, order.generator, ids, text, stopped)
        logprobs, taken = [each for piece in pieces for each in piece.logprobs], len(told[order.generator])
        step = SearchStep(order.generator, text, told, odds[:taken], logprobs, _next_entropy(odds, taken))
        order.pending.value = self.search.add_step(order, step, stopped)

    def finish_score(self, order: ScoreOp, score: ScorerOutput | OutriderError) -> None:
        if isinstance(score, OutriderError):
            raise score
        order.pending.value, stats = self.search.combine_rewards(score.rewards), self.search.stats
        stats.count("reward_calls")
        stats.count("reward_tokens", score.tokens)
        stats.count("reward_flops", round(score.flops))

    def record_usage(self, child: StepRequest, used: Stats, drafter_flops: float) -> None:
        """For a step, whether or not it was finished or is kept. `drafter_flops` are of the target's own drafter."""
        stats, writer = self.search.stats, child.op.generator
        stats.count("discarded_tokens", sum(len(piece.token_ids) for piece in child.pieces))
        stats.count(f"{writer}_tokens", used.target_tokens)
        stats.count(f"{writer}_flops", round(used.target_tokens * self._voices[writer].flops_per_token))
        if writer == "target":
            stats.target_passes = max(stats.target_passes, child.passes + used.target_passes)
            stats.count("draft_flops", round(used.draft_tokens * drafter_flops))
            for name in ("drafted", "accepted", "draft_tokens", "preemptions"):
                stats.count(name, used[name])

    def close(self) -> None:
        self._steps.close()


def _next_entropy(odds: list[TokenStats], taken: int) -> float | None:
    return odds[taken].entropy if len(odds) > taken else None
