"""One sequence's line to the drafter, which is told only what it has not heard yet."""

from collections.abc import Sequence as Tokens
from dataclasses import replace
from itertools import islice
from typing import Any, Self

from outrider.pipelines.actions import Call, Reserve, Steps, Wait
from outrider.pipelines.passes import prefill
from outrider.pipelines.schedules.cast import Cast
from outrider.pipelines.sequence import Sequence
from outrider.pipelines.speculative.drafter import Lease, States, Sync
from outrider.pipelines.speculative.grammar import fitted
from outrider.pipelines.speculative.tree import Tree
from outrider.pipelines.stages import as_rows
from outrider.platform.segments import Readout


class Feed:
    def __init__(self, sequence: Sequence, cast: Cast) -> None:
        self.states: list[States] = []
        self._sequence, self._cast = sequence, cast
        self._heard, self._has_sent_prompt = 0, False
        self._news: dict[str, Any] = {}  # fields of the next Sync, from the last pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        sequence = self._sequence
        if self._cast.drafter:
            self.states = []
            self._cast.drafter.call("release", self._sync(), sequence.finish_reason is not None)

    def prefill(self) -> Steps[None]:
        """The target reads the prompt, and the drafter hears of it as early as it can make use of that."""
        sequence, cast, needs = self._sequence, self._cast, self._cast.needs
        if needs.anchors and needs.whole_prompt:  # a reused prefix would come without its states
            sequence.cache.crop(0)
            sequence.stats.cached_tokens = 0
        elif cast.drafter and cast.apart and sequence.remaining > 2:
            if cast.drafter_prefills_in_step:
                yield from self._read_to(len(sequence.cache) + cast.chunk)
            else:
                yield from self._tell()
        yield from prefill(sequence, cast.target, needs.anchors, self._note_chunk)

    def draft(self) -> Steps[Tree]:
        """Asks for a draft and waits for it."""
        call, sequence = (yield from self.request()), self._sequence
        tree = yield from self.collect(call)
        if call.payload.lease:
            sequence.cache.keep(())
        return fitted(tree, sequence.sampler, sequence.tokens, call.payload.max_depth, call.payload.max_nodes)

    def request(self, ahead: Tokens[int] = ()) -> Steps[Call]:
        """Asks for a draft that follows the committed tokens and then `ahead`."""
        sync = self._sync(ahead)
        if count := min(self._cast.needs.scratch, sync.max_nodes):
            sync = replace(sync, lease=Lease(self._sequence.cache.slots, (yield Reserve(count))))
        call = Call(self._cast.drafting["propose"], sync)
        yield call
        return call

    def collect(self, call: Call) -> Steps[Tree]:
        tree: Tree = yield Wait(call)
        self._heard, self._news, self.states = call.payload.keep_length + len(call.payload.new_tokens), {}, []
        for name, amount in tree.counts.items():
            self._sequence.stats.count(name, amount)
        return tree

    def observe(self, tree: Tree, readout: Readout, accepted: list[int]) -> None:
        """Notes what the drafter needs of a pass. Call it after `collect`, and before the commit."""
        needs, root = self._cast.needs, len(self._sequence.tokens) - 1
        self.states += (States(n, root, as_rows(readout.taps[n])[accepted]) for n in needs.anchors if n in readout.taps)
        if needs.draws:
            self._news["drawn"] = {path: drawn[0] for path, drawn in zip(tree.paths(), readout.tokens, strict=True)}
        if needs.odds:
            odds = (dict(islice(row.items(), self._cast.successors)) for row in readout.alternatives)
            self._news["odds"] = dict(zip(tree.paths(), odds, strict=False))
        if needs.attention and readout.attention is not None:
            columns = [*range(root), *(root + row for row in accepted)]
            self._news["attention"] = as_rows(readout.attention[accepted[-1]])[columns]

    def _note_chunk(self, start: int, readout: Readout) -> Steps[None]:
        is_last = len(self._sequence.cache) == len(self._sequence.tokens)
        for layer, tapped in readout.taps.items():
            if self._cast.needs.whole_prompt:
                self.states.append(States(layer, start, as_rows(tapped)))
            elif is_last:
                self.states.append(States(layer, start + len(tapped) - 1, as_rows(tapped[-1:])))
        if self.states and not is_last:  # a whole prompt's would not fit a message
            yield from self._tell()
        elif (
            self._cast.drafter and self._cast.drafter_prefills_in_step and not is_last and self._sequence.remaining > 2
        ):
            yield from self._read_to(len(self._sequence.cache))

    def _read_to(self, position: int) -> Steps[None]:
        sync = replace(self._sync(), read_to=position)
        if self._has_sent_prompt:
            sync = replace(sync, keep_length=len(self._sequence.tokens), new_tokens=[], sampler=None, block_hashes={})
        self._has_sent_prompt = True
        yield Call(self._cast.drafting["read"], sync, awaited=False)

    def _tell(self) -> Steps[None]:
        sync, self.states = self._sync(), []
        yield Call(self._cast.drafting["read"], sync, awaited=False)

    def _sync(self, ahead: Tokens[int] = ()) -> Sync:
        sequence = self._sequence
        max_nodes = max(0, sequence.spare_slots - 1) if sequence.remaining > 1 + len(ahead) else 0
        return Sync(
            sequence=sequence.request.id,
            keep_length=self._heard,
            new_tokens=sequence.tokens[self._heard :],
            sampler=None if self._heard else sequence.sampler,
            max_depth=max(0, min(sequence.remaining - 1 - len(ahead), max_nodes)),
            max_nodes=max_nodes,
            ahead=ahead,
            states=self.states,
            needs_short_steps=sequence.needs_short_steps,
            block_hashes={} if self._heard else sequence.cache.block_hashes,
            **self._news,
        )
