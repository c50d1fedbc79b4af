"""The target's passes that every left-to-right schedule is made of."""

from collections.abc import Callable, Iterable
from collections.abc import Sequence as Layers
from itertools import islice

from outrider.pipelines.engine.actions import (
    AllocateSlots,
    BatchedMethod,
    CommitTokens,
    LoopCoroutine,
    SchedulePrefill,
    call_and_wait,
)
from outrider.pipelines.engine.outputs import TokenLogprob, TokenStats
from outrider.pipelines.engine.sequence import Sequence
from outrider.pipelines.speculative.drafter import Needs
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.core.segments import OutputSpec, Readout, Segment, tree_mask
from outrider.platform.sampling.sampler import force_token


def compute_tokens(
    sequence: Sequence, target: BatchedMethod, count: int, output_spec: OutputSpec
) -> LoopCoroutine[Readout]:
    """Runs the sequence's next `count` committed tokens through the target, and keeps their slots."""
    start, slots = sequence.num_computed_tokens, (yield AllocateSlots(count))
    tokens, positions = sequence.tokens[start : start + count], range(start, start + count)
    readout = yield from call_and_wait(target, Segment(tokens, positions, slots, sequence.cache.slots, output_spec))
    sequence.stats.target_tokens += count
    sequence.cache.keep(slots)
    return readout


def prefill(
    sequence: Sequence,
    target: BatchedMethod,
    taps: Layers[int] = (),
    note: Callable[[int, Readout], LoopCoroutine[None]] | None = None,
) -> LoopCoroutine[None]:
    """Brings the cache up to date a chunk at a time, so that other requests go on decoding, and commits a token."""
    tokens, cache = sequence.tokens, sequence.cache
    while (start := sequence.num_computed_tokens) < len(tokens):
        end = start + (yield SchedulePrefill(len(tokens) - start))
        draws = [force_token(token) for token in tokens[start + 1 : end + 1]] if sequence.needs_prompt_logprobs else []
        scored, top = len(draws), sequence.request.params.prompt_logprobs
        if end == len(tokens):
            draws.append(sequence.sampler.metadata(tokens))
        alternatives = max(num_requested_logprobs(sequence), max(top or 0, 1) if scored else 0)
        want = OutputSpec(
            range(end - start - len(draws), end - start),
            draws,
            num_candidates=sequence.request.pause.num_candidates if sequence.request.pause else 1,
            num_logprobs=alternatives,
            logprob_stats=sequence.request.return_token_stats,
            aux_hidden_layers=taps,
        )
        readout = yield from compute_tokens(sequence, target, end - start, want)
        cache.cache_prefix(tokens)
        sequence.prompt_logprobs += _logprobs(readout, range(scored), top)
        if note:
            yield from note(start, readout)
    yield make_commit(sequence, readout, [scored], [readout.tokens[scored][0]])


def verify(
    sequence: Sequence, target: BatchedMethod, tree: Tree, needs: Needs
) -> LoopCoroutine[tuple[Segment, Readout]]:
    """One pass over the last committed token and the tree beneath it, with a token drawn at every row."""
    tokens, paths = sequence.tokens, tree.paths()
    slots = yield AllocateSlots(len(paths))
    draws = [sequence.sampler.metadata(tokens, path) for path in paths]
    want = OutputSpec(
        range(len(paths)),
        draws,
        num_logprobs=max(needs.top_logprobs, num_requested_logprobs(sequence)),
        logits=needs.logits,
        hidden_states=needs.hidden_states,
        logprob_stats=sequence.request.return_token_stats,
        aux_hidden_layers=needs.anchors,
        attention_layers=needs.attention,
    )
    segment = Segment(
        tokens=tree.row_tokens(tokens[-1]),
        positions=[len(tokens) - 1 + len(path) for path in paths],
        slots=slots,
        context=sequence.cache.slots,
        output_spec=want,
        attention_mask=tree_mask([-1, *tree.parents]),
    )
    readout = yield from call_and_wait(target, segment)
    sequence.stats.drafted += len(tree.tokens)
    sequence.stats.target_tokens += len(paths)
    return segment, readout


def make_commit(
    sequence: Sequence, readout: Readout, rows: list[int], tokens: list[int], last_drafted: bool = False
) -> CommitTokens:
    """`tokens` follow `rows`. All but the last had been drafted, and that too if a drafter got there first."""
    if readout.logprobs and readout.logits is not None:  # they are of the rows' own draws, which a rule may overrule
        for row, token in zip(rows, tokens, strict=True):
            if token != readout.tokens[row][0]:
                readout.logprobs[row] = float(readout.logits[row].log_softmax(0)[token])
    sampler, accepted = sequence.sampler, len(tokens) - 1 + last_drafted
    forced = [
        n
        for n in range(accepted if sampler.grammar else 0)
        if sampler.forced_token(sequence.tokens, tokens[:n]) is not None
    ]
    spreads = [] if readout.logprob_stats is None else readout.logprob_stats.tolist()
    odds = [
        TokenStats(spreads[row][0], spreads[row][3], readout.processed_logprobs[row], _forks(readout, row))
        for row in rows
        if spreads
    ]
    return CommitTokens(
        tokens, accepted, _logprobs(readout, rows, sampler.params.logprobs), forced=forced, token_stats=odds
    )


def num_requested_logprobs(sequence: Sequence) -> int:
    top = sequence.request.params.logprobs
    return 0 if top is None else max(top, 1)


def _forks(readout: Readout, row: int) -> list[tuple[int, float]]:
    return list(zip(readout.tokens[row], readout.confidences[row], strict=True))


def _logprobs(readout: Readout, rows: Iterable[int], top: int | None) -> list[TokenLogprob]:
    return [
        TokenLogprob(readout.logprobs[row], dict(islice(readout.alternatives[row].items(), top)))
        for row in (rows if top is not None else ())
    ]
