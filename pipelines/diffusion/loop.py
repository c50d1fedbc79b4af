"""The decode loop of diffusion models: evaluate the branches, keep the winner, commit its proposals, fork again.

A canvas depends on its whole history. So a restarted request repeats its rounds from the prompt, and commits only the
tokens that its caller has not had yet.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from outrider.actors.handle import LocalHandle
from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Floats, Proposals
from outrider.pipelines.diffusion.parts import BranchOutput, DiffusionParts, DraftScoreRequest
from outrider.pipelines.diffusion.plan import DenoisingPlan
from outrider.pipelines.diffusion.rounds import RoundPlanner
from outrider.pipelines.engine import actions
from outrider.pipelines.engine.actions import BatchedRpc, LoopCoroutine, call_and_wait
from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.engine.sequence import Sequence
from outrider.platform.core.errors import OutriderError


@dataclass(frozen=True)
class DiffusionLoop:
    """Runs the parts of one `DenoisingPlan`. A step denoises, then copies KV entries, then runs any draft model."""

    context: LoopContext
    plan: DenoisingPlan

    @cached_property
    def phases(self) -> list[list[BatchedRpc]]:
        from outrider.pipelines.diffusion.replicas import DenoiserGroup, DenoiserReplica  # imports torch

        local = LocalHandle(DenoiserReplica(self.context.model, self.context.timeline))
        replicas = LocalHandle(DenoiserGroup([local, *self.context.replicas]))
        denoise, copy = BatchedRpc(replicas, "run"), BatchedRpc(replicas, "copy")
        return [[denoise], [copy], self.context.drafter_phase("score")]

    def __call__(self, sequence: Sequence) -> LoopCoroutine[None]:
        return self._denoise(sequence, self.plan)

    def without_speculation(self, sequence: Sequence) -> LoopCoroutine[None]:
        yield from self._denoise(sequence, self.plan.plain)

    def _denoise(self, sequence: Sequence, plan: DenoisingPlan) -> LoopCoroutine[None]:
        ([denoise], [copy], _), score = self.phases, partial(self._score, sequence)
        request = sequence.request
        canvas, parts = plan.begin(request, sequence.max_length, sequence.max_model_len, sequence.eos_token_ids)
        start, counts = parts.blocks.geometry.start, Counter[str]()
        sequence.max_length = min(sequence.max_length, len(request.prompt) + len(canvas) - start)
        sequence.prefills = False
        slots = yield actions.AllocateSlots(len(canvas))
        rounds = RoundPlanner(parts, sequence.sampler, slots, 1 + len(self.context.replicas))
        branches, window = [canvas], parts.blocks.advance(canvas)
        while True:
            work = yield from rounds.plan(branches, window)
            results: list[BranchOutput] = yield from call_and_wait(denoise, work)
            outputs = results[: len(branches)] if len(branches) > 1 else [_join_blocks(results)]
            winner = parts.branching.select(branches, outputs, window, parts) if len(branches) > 1 else 0
            if copies := rounds.copies(winner):
                yield from call_and_wait(copy, copies)

            evaluated, proposals = branches, _observed(branches[winner], outputs[winner], parts)
            proposals = parts.confidence.refine(branches[winner], proposals, window, rounds.resample)
            yield from parts.commit.query_draft_model(branches[winner], proposals, window, score, rounds.resample)
            branches, window = _commit_and_fork(branches[winner], proposals, window, parts)
            canvas = branches[0]
            counts.update(rounds=1, branches=len(evaluated), positions=sum(len(task.segment) for task in work.tasks))
            if self.context.timeline.enabled:
                *shown, after = (_reply_with_masks(each, start) for each in (*evaluated, canvas))
                details = {"request": request.id, "first": counts["rounds"] == 1, "start": start, "branches": shown}
                details |= {"scores": [output.score for output in outputs], "winner": winner, "after": after}
                self.context.timeline.mark("round", details)
            if request.params.trace:
                yield actions.EmitCanvas(_reply_with_masks(canvas, start))
            if settled := canvas.tokens[start + sequence.num_output_tokens : canvas.first_mask].tolist():
                stats, num_rows = sequence.stats, counts["positions"]
                vars(stats).update(branches=counts["branches"], positions=num_rows, filled=canvas.num_filled)
                stats.target_tokens = num_rows
                yield actions.CommitTokens(settled, 0, [], passes=counts["rounds"] - stats.target_passes)

    def _score(self, sequence: Sequence, request: DraftScoreRequest) -> LoopCoroutine[Floats]:
        request = request._replace(cache_namespace=sequence.request.params.cache_namespace)
        return call_and_wait(self.context.drafter_rpcs["score"], request)


def _reply_with_masks(canvas: Canvas, start: int) -> list[int]:
    return np.where(canvas.masked, -1, canvas.tokens)[start:].tolist()


def _commit_and_fork(
    canvas: Canvas, proposals: Proposals, window: DecodeWindow, parts: DiffusionParts
) -> tuple[list[Canvas], DecodeWindow]:
    """Commits, and returns the next round's branches (the anchor first) and window. The last anchor has no masks."""
    window = parts.blocks.revise(window, canvas, proposals)
    stops_early = parts.early_stop(canvas, proposals)
    anchor = canvas.fill(proposals) if stops_early else parts.fill_masks(canvas, proposals, window)
    while anchor.masked.any():
        candidates, window = proposals.masked_in(anchor, window.span), parts.blocks.advance(anchor)
        forks = parts.branching.fork(anchor, candidates.masked_in(anchor, window.span), window, parts)
        # A branch that leaves no open mask has a perfect score, so it wins with no pass.
        if not (complete := next((fork for fork in forks if not len(fork.mask_positions(window.span))), None)):
            return [anchor, *forks], window
        anchor = complete
    return [anchor], window


def _join_blocks(outputs: list[BranchOutput]) -> BranchOutput:
    """Joins the outputs of the devices that each computed some blocks of one branch."""
    found = [each for each in outputs if each.proposals and len(each.proposals.tokens)]
    if len(found) == 1:
        return found[0]
    columns = zip(*(each.proposals for each in found if each.proposals), strict=True)
    return BranchOutput(Proposals._make(None if own[0] is None else np.concatenate(own) for own in columns))


def _observed(canvas: Canvas, output: BranchOutput, parts: DiffusionParts) -> Proposals:
    """Shows the whole output to the commit rule, and returns only the proposals for masked positions."""
    assert output.proposals, "the winner is the best of its own device"
    if (output.proposals.tokens < 0).any():
        raise OutriderError(
            "The model's logits were not finite. Its weights are damaged, or it overflows: try float32."
        )
    parts.commit.observe(output)
    masked = canvas.masked[output.proposals.positions]
    return output.proposals if masked.all() else output.proposals.select(masked)
