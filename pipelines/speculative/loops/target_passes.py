"""The target's forward passes, prefill and verification, from which the left-to-right decode loops are built."""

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
    aux_hidden_layers: Layers[int] = (),
    on_chunk: Callable[[int, Readout], LoopCoroutine[None]] | None = None,
) -> LoopCoroutine[None]:
    """Computes the uncached tokens in chunks, so that other requests go on decoding, and commits the next token.

    `on_chunk` gets each chunk's first position and output.
    """
    tokens = sequence.tokens
    while (start := sequence.num_computed_tokens) < len(tokens):
        end = start + (yield SchedulePrefill(len(tokens) - start))
        sampling = list(map(force_token, tokens[start + 1 : end + 1])) if sequence.needs_prompt_logprobs else []
        num_scored, top = len(sampling), sequence.request.params.prompt_logprobs
        if end == len(tokens):
            sampling.append(sequence.sampler.metadata(tokens))
        output_spec = OutputSpec(
            range(end - start - len(sampling), end - start),
            sampling,
            num_candidates=sequence.request.pause.num_candidates if sequence.request.pause else 1,
            num_logprobs=max(num_requested_logprobs(sequence), max(top or 0, 1) if num_scored else 0),
            logprob_stats=sequence.request.return_token_stats,
            aux_hidden_layers=aux_hidden_layers,
        )
        readout = yield from compute_tokens(sequence, target, end - start, output_spec)
        sequence.cache.cache_prefix(tokens)
        sequence.prompt_logprobs += _logprobs(readout, range(num_scored), top)
        if on_chunk:
            yield from on_chunk(start, readout)
    yield make_commit(sequence, readout, [num_scored], [readout.tokens[num_scored][0]])


def verify(
    sequence: Sequence, target: BatchedMethod, tree: Tree, needs: Needs
) -> LoopCoroutine[tuple[Segment, Readout]]:
    """Runs the last committed token and the draft tree beneath it, and samples a token at every row."""
    tokens, paths = sequence.tokens, tree.paths()
    slots = yield AllocateSlots(len(paths))
    sampling = [sequence.sampler.metadata(tokens, path) for path in paths]
    output_spec = OutputSpec(
        range(len(paths)),
        sampling,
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
        output_spec=output_spec,
        attention_mask=tree_mask([-1, *tree.parents]),
    )
    readout = yield from call_and_wait(target, segment)
    sequence.stats.drafted += len(tree.tokens)
    sequence.stats.target_tokens += len(paths)
    return segment, readout


def make_commit(
    sequence: Sequence, readout: Readout, rows: list[int], tokens: list[int], last_drafted: bool = False
) -> CommitTokens:
    """The commit of `tokens`, one after each of `rows`. All were drafted but the last, unless `last_drafted`."""
    if readout.logprobs and readout.logits is not None:  # a rule may commit another token than its row sampled
        for row, token in zip(rows, tokens, strict=True):
            if token != readout.tokens[row][0]:
                readout.logprobs[row] = float(readout.logits[row].log_softmax(0)[token])
    sampler, accepted = sequence.sampler, len(tokens) - 1 + last_drafted
    constrained = range(accepted if sampler.grammar else 0)
    forced = [n for n in constrained if sampler.forced_token(sequence.tokens, tokens[:n]) is not None]
    stats = [] if readout.logprob_stats is None else readout.logprob_stats.tolist()
    token_stats = [
        TokenStats(stats[row][0], stats[row][3], readout.processed_logprobs[row], _candidates(readout, row))
        for row in rows
        if stats
    ]
    logprobs = _logprobs(readout, rows, sampler.params.logprobs)
    return CommitTokens(tokens, accepted, logprobs, forced=forced, token_stats=token_stats)


def num_requested_logprobs(sequence: Sequence) -> int:
    """How many top log-probabilities a pass must return. At least 1 is needed to get the sampled token's own."""
    top = sequence.request.params.logprobs
    return 0 if top is None else max(top, 1)


def _candidates(readout: Readout, row: int) -> list[tuple[int, float]]:
    return list(zip(readout.tokens[row], readout.confidences[row], strict=True))


def _logprobs(readout: Readout, rows: Iterable[int], top: int | None) -> list[TokenLogprob]:
    return [
        TokenLogprob(readout.logprobs[row], dict(islice(readout.alternatives[row].items(), top)))
        for row in (rows if top is not None else ())
    ]
