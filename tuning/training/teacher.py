"""The frozen target, as a source of text and features.

It batches its own passes, since the engine hands back tokens only and a second pass for features would cost nearly
as much as writing the text.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from outrider.pipelines.mailroom import Job
from outrider.platform.cache import SlotTable
from outrider.platform.config import DecoderConfig
from outrider.platform.errors import OutriderError
from outrider.platform.loading import load_model, plan_model
from outrider.platform.model import Model
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.sampling import Sampler, derive
from outrider.platform.segments import Ids, Readout, Segment, Want
from outrider.tuning.training.example import Example, Features, Text, common_opening


@dataclass(eq=False)
class _Reply:
    """A text that is being written."""

    text: Text
    sampler: Sampler
    slots: Ids  # for the longest that it may grow, so that it is never preempted
    fed: int = 0
    readouts: list[Readout] = field(default_factory=list)


class Teacher:
    def __init__(self, config: DecoderConfig, taps: Sequence[int]) -> None:
        self._config, self._taps = config, tuple(taps)

    @cached_property
    def _model(self) -> Model:
        """Loaded at first need, which never comes if everything is on disk."""
        checkpoint = Checkpoint(self._config.model_source)
        return load_model(checkpoint, plan_model(checkpoint, self._config, "target"))

    def write(self, jobs: Mapping[str, Job], end_ids: frozenset[int]) -> Iterator[Example]:
        """Answers the jobs, which are given by key, and yields each as it ends."""
        if not jobs:
            return
        waiting, table = deque(jobs.items()), SlotTable(self._model.capacity)
        running: list[_Reply] = []
        shared, opening = self._read_opening([prompt for prompt, _ in jobs.values()], table)
        while waiting or running:
            while waiting and len(running) < self._config.max_batch and not self._prefilling(running):
                key, (prompt, params) = waiting[0]
                rows = min(len(prompt) + params.max_tokens, self._model.window, self._model.capacity) - 1
                if rows - len(shared) > table.available:
                    break
                waiting.popleft()
                sampler = Sampler(params, derive(params.seed or 0, int(key, 16)), 0, len(prompt))
                slots = np.array([*shared, *table.take(rows - len(shared))], np.int32)
                running.append(_Reply(Text(key, list(prompt), len(prompt)), sampler, slots, len(shared), [*opening]))
            for reply in self._step(running, end_ids):
                running.remove(reply)
                table.release(reply.slots[len(shared) :].tolist())
                yield Example(reply.text, self._gather(reply.readouts))

    def features(self, text: Text) -> Features:
        """What `write` gave with this text: bit for bit on the C back end, and up to rounding elsewhere.

        It takes the whole cache, so no `write` may be under way.
        """
        return self._gather(self._read(text, np.arange(len(text.tokens) - 1, dtype=np.int32)))

    def _read_opening(self, prompts: list[list[int]], table: SlotTable) -> tuple[Ids, list[Readout]]:
        """Runs once what all the prompts begin with. Returns its slots and its states."""
        tokens = common_opening([prompt[:-1] for prompt in prompts])
        slots = np.array(table.take(len(tokens)), np.int32)
        return slots, self._read(Text("", tokens, len(tokens) + 1), slots)

    def _read(self, text: Text, slots: Ids) -> list[Readout]:
        starts = range(0, len(slots), self._config.prefill_chunk)
        return [_compact(*self._model.run([self._segment(text, slots, start)])) for start in starts]

    def _prefilling(self, running: list[_Reply]) -> bool:
        """Whether the next pass already has a chunk's worth of prompts."""
        return sum(max(0, reply.text.prompt_length - reply.fed) for reply in running) >= self._config.prefill_chunk

    def _step(self, running: list[_Reply], end_ids: frozenset[int]) -> list[_Reply]:
        """Runs one pass, and returns the replies that it ended."""
        segments = [self._segment(reply.text, reply.slots, reply.fed, reply.sampler) for reply in running]
        ended = []
        for reply, segment, readout in zip(running, segments, self._model.run(segments), strict=True):
            reply.fed += len(segment)
            reply.readouts.append(_compact(readout))
            if not readout.tokens:
                continue
            if (token := readout.tokens[0][0]) < 0:
                raise OutriderError("The target's logits were not finite. If its weights are sound, try float32.")
            reply.text.tokens.append(token)
            if reply.fed == len(reply.slots) or (token in end_ids and not reply.sampler.params.ignore_eos):
                ended.append(reply)
        return ended

    def _segment(self, text: Text, slots: Ids, start: int, sampler: Sampler | None = None) -> Segment:
        stop = min(start + self._config.prefill_chunk, len(text.tokens), len(slots))
        rows = range(max(0, text.prompt_length - 1 - start), stop - start)
        draws = [sampler.draw(text.tokens)] if sampler and rows else []
        want = Want(rows, draws, hidden=bool(rows), taps=self._taps)
        return Segment(text.tokens[start:stop], range(start, stop), slots[start:stop], slots[:start], want)

    def _gather(self, readouts: list[Readout]) -> Features:
        taps = {layer: torch.cat([readout.taps[layer] for readout in readouts]) for layer in self._taps}
        return Features(taps, torch.cat([readout.hidden for readout in readouts if readout.hidden is not None]))


def _compact(readout: Readout) -> Readout:
    """In bfloat16, since a few channels of a residual stream can overflow float16."""
    taps = {layer: rows.to("cpu", torch.bfloat16) for layer, rows in readout.taps.items()}
    hidden = None if readout.hidden is None else readout.hidden.to("cpu", torch.bfloat16)
    return replace(readout, taps=taps, hidden=hidden)
