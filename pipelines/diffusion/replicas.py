"""Copies of the denoiser: one beside its model, and all of them as the loop sees them."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from outrider.actors.handle import Handle
from outrider.pipelines.diffusion.canvas import Proposals, RowAttention
from outrider.pipelines.diffusion.parts import BranchOutput, best_branch
from outrider.pipelines.diffusion.rounds import DenoiseTask, KVCopy, RoundInput
from outrider.pipelines.engine.timeline import Timeline
from outrider.pipelines.workers.pipeline_parallel import FloatArray, to_array
from outrider.platform.backends.torch.sampler import sample_logits, sampling_probs
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Int32Array, OutputSpec, Readout, SamplingMetadata, Segment

DeviceTasks = list[list[DenoiseTask]]  # one device's tasks, by request
BranchOutputs = list[list[BranchOutput]]


class DenoiserReplica:
    def __init__(self, model: Model, timeline: Timeline) -> None:
        self._model, self._timeline = model, timeline
        self._paused: tuple[Generator[Any, Any, list[Readout]], DeviceTasks] | None = None

    def denoise(self, share: DeviceTasks) -> BranchOutputs:
        segments = [task.segment for tasks in share for task in tasks]
        with self._timeline.computing("pass", rows=sum(map(len, segments))):
            return _verdicts(share, self._model.run(segments))

    def begin(self, share: DeviceTasks) -> FloatArray | BranchOutputs:
        """Starts a pass in step with other devices. Returns the first layer's keys and values."""
        self._paused = self._model.run_with_kv_exchange([task.segment for tasks in share for task in tasks]), share
        return self.exchange(None)

    def exchange(self, theirs: tuple[Int32Array, FloatArray] | None) -> FloatArray | BranchOutputs:
        """Goes on to the next layer's keys and values, or to the end."""
        assert self._paused
        steps, share = self._paused
        with self._timeline.computing("layer"):
            try:
                return to_array(steps.send(theirs and (theirs[0], torch.from_numpy(theirs[1]))))
            except StopIteration as done:
                self._paused = None
                return _verdicts(share, done.value)

    def entries(self, slots: list[Int32Array]) -> list[np.ndarray]:
        exported = (self._model.export_kv(own) for own in slots)
        return [to_array(own) if own.is_floating_point() else own.numpy() for own in exported]

    def overwrite(self, writes: list[tuple[Int32Array, np.ndarray]]) -> None:
        for slots, entries in writes:
            self._model.import_kv(slots, torch.from_numpy(entries))


def _verdicts(share: DeviceTasks, readouts: list[Readout]) -> BranchOutputs:
    unread, verdicts = iter(readouts), []
    for tasks in share:
        own = [_verdict(task, next(unread)) for task in tasks]
        if judged := [index for index, task in enumerate(tasks) if task.scoring]:
            best = judged[best_branch([own[index].score for index in judged], first=tasks[judged[0]].branch)]
            own = [verdict if index == best else BranchOutput(None, verdict.score) for index, verdict in enumerate(own)]
        verdicts.append(own)
    return verdicts


def _verdict(task: DenoiseTask, readout: Readout) -> BranchOutput:
    proposals = _proposals(task.positions, readout)
    if readout.logits is not None:
        untempered = SamplingMetadata(temperature=1, adjustments=task.segment.output_spec.sampling[0].adjustments)
        rows = torch.stack([sampling_probs(row, untempered) for row in readout.logits])
        proposals = proposals._replace(probs=rows.numpy(force=True))
    attended = (
        None if readout.attention_weights is None else _attended(task.segment, to_array(readout.attention_weights))
    )
    if not task.scoring:
        return BranchOutput(proposals, None, attended)
    judge, canvas = task.scoring
    return BranchOutput(proposals, judge(canvas, proposals), attended)


def _attended(segment: Segment, weights: FloatArray) -> RowAttention:
    """A segment's keys are what lies before its rows, what lies after them, and then the rows themselves."""
    first = int(segment.positions[0])
    before, after, own = np.split(weights, [first, len(segment.context)], axis=1)
    return RowAttention(first, np.hstack((before, own, after)))


def _proposals(positions: Int32Array, readout: Readout) -> Proposals:
    spreads = np.empty((0, 4), np.float32) if readout.logprob_stats is None else readout.logprob_stats
    return Proposals(positions, np.array([drawn[0] for drawn in readout.tokens], np.int32), spreads)


def resample_proposals(proposals: Proposals, draws: list[SamplingMetadata]) -> Proposals:
    """From their distributions, which have had the edits already."""
    want = OutputSpec(range(len(draws)), [replace(draw, adjustments=None) for draw in draws], logprob_stats=True)
    readout = sample_logits(torch.as_tensor(proposals.probs).log(), want)
    return _proposals(proposals.positions, readout)._replace(probs=proposals.probs)


class DenoiserGroup:
    """Device 0 is in this process. It is called last, so that the others work meanwhile."""

    def __init__(self, handles: Sequence[Handle]) -> None:
        self._handles = handles

    def run(self, rounds: list[RoundInput]) -> BranchOutputs:
        """A verdict for each task. Unless the devices work in step, each is called once."""
        shares: dict[int, DeviceTasks] = defaultdict(lambda: [[] for _ in rounds])
        for index, own in enumerate(rounds):
            for task in own.tasks:
                shares[task.device][index].append(task)
        in_step = len(shares) > 1 and any(own.exchanges_kv for own in rounds)
        results = self._in_step(shares) if in_step else self._call("denoise", shares)
        return [[results[task.device][index].pop(0) for task in own.tasks] for index, own in enumerate(rounds)]

    def copy(self, requests: list[list[KVCopy]]) -> list[None]:
        copies: dict[int, list[KVCopy]] = defaultdict(list)
        for copy in (copy for own in requests for copy in own):
            copies[copy.device].append(copy)
        entries = self._call("entries", {device: [copy.source for copy in own] for device, own in copies.items()})
        writes = [(copy.target, rows) for d, own in copies.items() for copy, rows in zip(own, entries[d], strict=True)]
        self._call("overwrite", dict.fromkeys(range(len(self._handles)), writes))
        return [None] * len(requests)

    def _in_step(self, shares: dict[int, DeviceTasks]) -> dict[int, BranchOutputs]:
        slots = {
            d: np.concatenate([task.segment.slots for own in share for task in own]) for d, share in shares.items()
        }

        def others(parts: dict[int, np.ndarray], device: int) -> np.ndarray:
            return np.concatenate([parts[other] for other in shares if other != device])

        results = self._call("begin", shares)
        while isinstance(next(iter(results.values())), np.ndarray):
            results = self._call("exchange", {d: (others(slots, d), others(results, d)) for d in shares})
        return results

    def _call(self, method: str, payloads: dict[int, Any]) -> dict[int, Any]:
        calls = {device: self._handles[device].call(method, payloads[device]) for device in sorted(payloads)[::-1]}
        return {device: call.result() for device, call in calls.items()}
