"""The target's passes that every left-to-right schedule is made of."""

from collections.abc import Callable, Iterable
from collections.abc import Sequence as Layers
from itertools import islice

from outrider.pipelines.actions import Chunk, Commit, Reserve, Role, Steps, ask
from outrider.pipelines.outputs import TokenLogprob
from outrider.pipelines.pause import Odds
from outrider.pipelines.sequence import Sequence
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.sampling import forcing
from outrider.platform.segments import Readout, Segment, Want, tree_mask


def prefill(
    sequence: Sequence,
    target: Role,
    taps: Layers[int] = (),
    note: Callable[[int, Readout], Steps[None]] | None = None,
) -> Steps[None]:
    """Brings the cache up to date a chunk at a time, so that other requests go on decoding, and commits a token."""
    tokens, cache = sequence.tokens, sequence.cache
    while len(cache) < len(tokens):
        start = len(cache)
        end = start + (yield Chunk(len(tokens) - start))
        draws = [forcing(token) for token in tokens[start + 1 : end + 1]] if sequence.scores_prompt else []
        scored, top = len(draws), sequence.request.params.prompt_logprobs
        if end == len(tokens):
            draws.append(sequence.sampler.draw(tokens))
        alternatives = max(wanted_alternatives(sequence), max(top or 0, 1) if scored else 0)
        want = Want(
            range(end - start - len(draws), end - start),
            draws,
            choices=sequence.request.pause.forks if sequence.request.pause else 1,
            alternatives=alternatives,
            spread=sequence.request.weighs,
            taps=taps,
        )
        slots = yield Reserve(end - start)
        readout = yield from ask(target, Segment(tokens[start:end], range(start, end), slots, cache.slots, want))
        sequence.stats.target_tokens += len(slots)
        cache.keep(slots)
        cache.seal(tokens)
        sequence.prompt_logprobs += _logprobs(readout, range(scored), top)
        if note:
            yield from note(start, readout)
    yield commit(sequence, readout, [scored], [readout.tokens[scored][0]])


def verify(
    sequence: Sequence,
    target: Role,
    tree: Tree,
    alternatives: int = 0,
    logits: bool = False,
    taps: Layers[int] = (),
    attention: int = 0,
    hidden: bool = False,
) -> Steps[tuple[Segment, Readout]]:
    """One pass over the last committed token and the tree beneath it, with a token drawn at every row."""
    tokens, paths = sequence.tokens, tree.paths()
    slots = yield Reserve(len(paths))
    draws = [sequence.sampler.draw(tokens, path) for path in paths]
    want = Want(
        range(len(paths)),
        draws,
        alternatives=max(alternatives, wanted_alternatives(sequence)),
        logits=logits,
        hidden=hidden,
        spread=sequence.request.weighs,
        taps=taps,
        attention=attention,
    )
    segment = Segment(
        tokens=tree.rows(tokens[-1]),
        positions=[len(tokens) - 1 + len(path) for path in paths],
        slots=slots,
        context=sequence.cache.slots,
        want=want,
        sees=tree_mask([-1, *tree.parents]),
    )
    readout = yield from ask(target, segment)
    sequence.stats.drafted += len(tree.tokens)
    sequence.stats.target_tokens += len(paths)
    return segment, readout


def commit(
    sequence: Sequence, readout: Readout, rows: list[int], tokens: list[int], last_drafted: bool = False
) -> Commit:
    """`tokens` follow `rows`. All but the last had been drafted, and that too if a drafter got there first."""
    if readout.logprobs and readout.logits is not None:  # they are of the rows' own draws, which a rule may overrule
        for row, token in zip(rows, tokens, strict=True):
            if token != readout.tokens[row][0]:
                readout.logprobs[row] = float(readout.logits[row].log_softmax(0)[token])
    sampler, accepted = sequence.sampler, len(tokens) - 1 + last_drafted
    forced = [
        n for n in range(accepted if sampler.guide else 0) if sampler.forced(sequence.tokens, tokens[:n]) is not None
    ]
    spreads = [] if readout.spreads is None else readout.spreads.tolist()
    odds = [
        Odds(spreads[row][0], spreads[row][3], readout.chances[row], _forks(readout, row)) for row in rows if spreads
    ]
    return Commit(tokens, accepted, _logprobs(readout, rows, sampler.params.logprobs), forced=forced, odds=odds)


def wanted_alternatives(sequence: Sequence) -> int:
    top = sequence.request.params.logprobs
    return 0 if top is None else max(top, 1)


def _forks(readout: Readout, row: int) -> list[tuple[int, float]]:
    return list(zip(readout.tokens[row], readout.confidences[row], strict=True))


def _logprobs(readout: Readout, rows: Iterable[int], top: int | None) -> list[TokenLogprob]:
    return [
        TokenLogprob(readout.logprobs[row], dict(islice(readout.alternatives[row].items(), top)))
        for row in (rows if top is not None else ())
    ]
