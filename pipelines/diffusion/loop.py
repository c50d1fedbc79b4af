"""The one loop of diffusion decoding: evaluate the branches, keep the winner, commit from its proposals, fork again.

What a canvas becomes depends on its whole history. So a restarted request goes through its rounds again from the
prompt, and commits only what its caller has not had yet.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from outrider.actors.handle import LocalHandle
from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, DraftScoreRequest, Floats, Proposals
from outrider.pipelines.diffusion.parts import BranchOutput, DiffusionParts
from outrider.pipelines.diffusion.plan import DenoisingPlan
from outrider.pipelines.diffusion.rounds import RoundPlanner
from outrider.pipelines.engine.actions import (
    AllocateSlots,
    BatchedMethod,
    CommitTokens,
    EmitCanvas,
    LoopCoroutine,
    call_and_wait,
)
from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.engine.sequence import Sequence
from outrider.platform.core.errors import OutriderError


@dataclass(frozen=True)
class DiffusionLoop:
    context: LoopContext
    plan: DenoisingPlan

    @cached_property
    def phases(self) -> list[list[BatchedMethod]]:
        from outrider.pipelines.diffusion.replicas import (
            DenoiserGroup,  # torch, which listing the methods does not need
        )

        replicas = LocalHandle(DenoiserGroup(self.context.replicas))
        return [
            [BatchedMethod(replicas, "run")],
            [BatchedMethod(replicas, "copy")],
            self.context.drafter_phase("score"),
        ]

    def __call__(self, sequence: Sequence) -> LoopCoroutine[None]:
        return self._denoise(sequence, self.plan)

    def without_speculation(self, sequence: Sequence) -> LoopCoroutine[None]:
        yield from self._denoise(sequence, self.plan.plain)

    def _denoise(self, sequence: Sequence, recipe: DenoisingPlan) -> LoopCoroutine[None]:
        ([denoise], [copy], _), score = self.phases, partial(self._score, sequence)
        canvas, parts = recipe.begin(
            sequence.request, sequence.max_length, sequence.max_model_len, sequence.eos_token_ids
        )
        start, counts = parts.blocks.geometry.start, Counter[str]()
        sequence.max_length = min(sequence.max_length, len(sequence.request.prompt) + len(canvas) - start)
        sequence.prefills = False
        rounds = RoundPlanner(parts, sequence.sampler, (yield AllocateSlots(len(canvas))), len(self.context.replicas))
        branches, frame = [canvas], parts.blocks.advance(canvas)
        while True:
            work = yield from rounds.plan(branches, frame)
            results: list[BranchOutput] = yield from call_and_wait(denoise, work)
            verdicts = results[: len(branches)] if len(branches) > 1 else [_joined(results)]
            winner = parts.branching.select(branches, verdicts, frame, parts) if len(branches) > 1 else 0
            if copies := rounds.copies(winner):
                yield from call_and_wait(copy, copies)

            evaluated, proposals = branches, _observed(branches[winner], verdicts[winner], parts)
            proposals = parts.confidence.refine(branches[winner], proposals, frame, rounds.resample)
            yield from parts.commit.query_draft_model(branches[winner], proposals, frame, score, rounds.resample)
            branches, frame = _move_on(branches[winner], proposals, frame, parts)
            canvas = branches[0]
            counts.update(rounds=1, branches=len(evaluated), positions=sum(len(task.segment) for task in work.tasks))
            self._note(sequence, start, evaluated, verdicts, winner, canvas, first=counts["rounds"] == 1)
            if sequence.request.params.trace:
                yield EmitCanvas(_shown(canvas, start))
            if settled := canvas.tokens[start + sequence.num_output_tokens : canvas.first_mask].tolist():
                vars(sequence.stats).update(
                    branches=counts["branches"], positions=counts["positions"], filled=canvas.num_filled
                )
                sequence.stats.target_tokens = counts["positions"]
                yield CommitTokens(settled, 0, [], passes=counts["rounds"] - sequence.stats.target_passes)

    def _score(self, sequence: Sequence, passage: DraftScoreRequest) -> LoopCoroutine[Floats]:
        return call_and_wait(
            self.context.drafter_methods["score"],
            passage._replace(cache_namespace=sequence.request.params.cache_namespace),
        )

    def _note(
        self,
        sequence: Sequence,
        start: int,
        branches: list[Canvas],
        verdicts: list[BranchOutput],
        winner: int,
        after: Canvas,
        first: bool,
    ) -> None:
        if self.context.timeline.enabled:
            *shown, last = (_shown(each, start) for each in (*branches, after))
            scores = [verdict.score for verdict in verdicts]
            details = {"start": start, "branches": shown, "scores": scores, "winner": winner, "after": last}
            self.context.timeline.mark("round", {"request": sequence.request.id, "first": first} | details)


def _shown(canvas: Canvas, start: int) -> list[int]:
    return np.where(canvas.masked, -1, canvas.tokens)[start:].tolist()


def _move_on(
    canvas: Canvas, proposals: Proposals, frame: DecodeWindow, parts: DiffusionParts
) -> tuple[list[Canvas], DecodeWindow]:
    """The next round's branches, the anchor first, and its frame. With no mask left there is no next round."""
    frame = parts.blocks.revise(frame, canvas, proposals)
    anchor = (
        canvas.fill(proposals) if parts.early_stop(canvas, proposals) else parts.fill_masks(canvas, proposals, frame)
    )
    while anchor.masked.any():
        candidates, frame = proposals.masked_in(anchor, frame.span), parts.blocks.advance(anchor)
        forks = parts.branching.fork(anchor, candidates.masked_in(anchor, frame.span), frame, parts)
        # A branch that leaves no open mask has a perfect score, so it wins with no pass.
        if not (complete := next((fork for fork in forks if not len(fork.mask_positions(frame.span))), None)):
            return [anchor, *forks], frame
        anchor = complete
    return [anchor], frame


def _joined(verdicts: list[BranchOutput]) -> BranchOutput:
    """One branch's proposals, from the devices that each had some of its blocks."""
    found = [each for each in verdicts if each.proposals and len(each.proposals.tokens)]
    if len(found) == 1:
        return found[0]
    columns = zip(*(each.proposals for each in found if each.proposals), strict=True)
    return BranchOutput(Proposals._make(None if own[0] is None else np.concatenate(own) for own in columns))


def _observed(canvas: Canvas, verdict: BranchOutput, parts: DiffusionParts) -> Proposals:
    """The proposals for masks. Those for filled positions are for the commit rule alone."""
    assert verdict.proposals, "the winner is the best of its own device"
    if (verdict.proposals.tokens < 0).any():
        raise OutriderError(
            "The model's logits were not finite. Its weights are damaged, or it overflows: try float32."
        )
    parts.commit.observe(verdict)
    masked = canvas.masked[verdict.proposals.positions]
    return verdict.proposals if masked.all() else verdict.proposals.select(masked)
