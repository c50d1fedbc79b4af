"""Consecutive tokens of one sequence pass through the target's stages, each at a different depth.

Every cycle the drafter guesses the token after the newest. The oldest leaves the last stage and judges the token
behind it. A wrong one flushes the pipe, which then refills from the correction.
"""

from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from outrider.pipelines.engine.actions import AllocateSlots, BatchedMethod, Call, LoopCoroutine, Wait
from outrider.pipelines.engine.sequence import Sequence
from outrider.pipelines.speculative.drafter import HiddenStates
from outrider.pipelines.speculative.loops.drafter_session import DrafterSession
from outrider.pipelines.speculative.loops.sequential import AutoregressiveLoop
from outrider.pipelines.speculative.loops.target_passes import make_commit, num_requested_logprobs
from outrider.pipelines.speculative.tree import Tree
from outrider.pipelines.workers.pipeline_parallel import FloatArray, StageOutput, stage_input
from outrider.platform.core.segments import OutputSpec, Readout, Segment


@dataclass
class _InFlight:
    segment: Segment  # of one row
    depth: int = 0  # stages finished
    hidden: FloatArray | None = None


@dataclass(frozen=True)
class PipelinedLoop(AutoregressiveLoop):
    @cached_property
    def phases(self) -> list[list[BatchedMethod]]:
        cast = self.context
        return [[*cast.drafter_phase("propose", "read"), *(role for role, _ in cast.stages), cast.target]]

    def __call__(self, sequence: Sequence) -> LoopCoroutine[None]:
        cast, stats, pipe = self.context, sequence.stats, deque[_InFlight]()  # oldest first
        with DrafterSession(sequence, cast) as feed:
            yield from feed.prefill()
            cycles = passes = 0
            while True:
                if not pipe:
                    yield from self._enter(sequence, pipe, sequence.tokens[-1])
                ahead = [entry.segment.tokens[0] for entry in pipe][1:]
                guess, readout = yield from self._cycle(pipe, feed, ahead)
                cycles += 1
                stats.count("cycles")
                if readout is None:
                    if guess:
                        yield from self._enter(sequence, pipe, guess[0])
                    continue

                [token], behind = readout.tokens[0], [*ahead, *guess][:1]
                stats.drafted += len(behind)
                feed.observe(Tree(), readout, [0])
                oldest = pipe.popleft().segment
                if behind != [token]:
                    pipe.clear()
                    feed.hidden_states = [
                        states for states in feed.hidden_states if states.start <= oldest.positions[0]
                    ]
                sequence.cache.keep(oldest.slots, speculative=(int(entry.segment.slots[0]) for entry in pipe))
                before, passes = passes, -(-cycles // len(cast.stages))
                yield replace(make_commit(sequence, readout, [0], [token], behind == [token]), passes=passes - before)
                if pipe and guess:
                    yield from self._enter(sequence, pipe, guess[0])

    def _enter(self, sequence: Sequence, pipe: deque[_InFlight], token: int) -> LoopCoroutine[None]:
        """Puts a token at the front of the pipe. The first is always the last committed one."""
        tokens, path = sequence.tokens, [*(entry.segment.tokens[0] for entry in pipe), token][1:]
        slots = yield AllocateSlots(1)
        context = np.concatenate((sequence.cache.slots, *(entry.segment.slots for entry in pipe)))
        alternatives = max(self.context.needs.top_logprobs, num_requested_logprobs(sequence))
        draws, weighs = [sequence.sampler.metadata(tokens, path)], sequence.request.return_token_stats
        want = OutputSpec(
            [0], draws, num_logprobs=alternatives, logprob_stats=weighs, aux_hidden_layers=self.context.needs.anchors
        )
        sequence.stats.target_tokens += 1
        pipe.append(_InFlight(Segment([token], [len(tokens) - 1 + len(path)], slots, context, want)))

    def _cycle(
        self, pipe: deque[_InFlight], feed: DrafterSession, ahead: list[int]
    ) -> LoopCoroutine[tuple[list[int], Readout | None]]:
        """Every token moves on by one stage. Returns the next guess, and the readout of a token that left."""
        stages, calls = self.context.stages, []
        drafting = yield from feed.request(ahead)
        for entry in pipe:
            role, layers = stages[entry.depth]
            calls.append(
                Call(role, stage_input(entry.segment, entry.hidden, layers, is_last=entry.depth == len(stages) - 1))
            )
            yield calls[-1]
        results: list[StageOutput] = []
        for call in calls:
            results.append((yield Wait(call)))
        guess = yield from feed.collect(drafting)
        for entry, passed in zip(pipe, results, strict=True):
            entry.depth, entry.hidden = entry.depth + 1, passed.hidden
            feed.hidden_states += (
                HiddenStates(layer, entry.segment.positions[0], rows)
                for layer, rows in passed.aux_hidden_states.items()
            )
        return guess.tokens, results[0].readout
