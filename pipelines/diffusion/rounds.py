"""Turns a round's branches, or its open blocks, into segments for each device, and keeps their KV caches equal."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Proposals
from outrider.pipelines.diffusion.parts import BranchScorer, DiffusionParts, RowPlan
from outrider.pipelines.engine.actions import AllocateSlots, LoopCoroutine
from outrider.platform.core.segments import Int32Array, OutputSpec, SamplingMetadata, Segment
from outrider.platform.sampling.sampler import Sampler, derive_key

_BANNED = -1e9  # the logit bias of the mask token


class DenoiseTask(NamedTuple):
    """One branch, or some blocks of a branch, to be computed on one device."""

    device: int
    branch: int
    segment: Segment
    positions: Int32Array  # the positions that the segment's output rows predict
    scoring: tuple[BranchScorer, Canvas] | None = None


class RoundInput(NamedTuple):
    """The forward passes of one request's round."""

    tasks: list[DenoiseTask]
    exchanges_kv: bool = False  # whether the devices exchange keys and values at every layer


class KVCopy(NamedTuple):
    """KV entries to copy from the `source` slots of one device to the `target` slots of every device."""

    device: int
    source: Int32Array
    target: Int32Array


def resample_proposals(proposals: Proposals, sampling: list[SamplingMetadata]) -> Proposals:
    """Samples again from `proposals.probs`, to which the logit adjustments have been applied already."""
    import torch  # which listing the methods does not need

    from outrider.platform.backends.torch.sampler import sample_logits

    unadjusted = [replace(metadata, adjustments=None) for metadata in sampling]
    output_spec = OutputSpec(range(len(sampling)), unadjusted, logprob_stats=True)
    readout = sample_logits(torch.as_tensor(proposals.probs).log(), output_spec)
    return Proposals.from_readout(proposals.positions, readout)._replace(probs=proposals.probs)


class RoundPlanner:
    """Plans the forward passes and KV copies of one request's rounds.

    Each position has a home slot, the same on every device. A row that must not overwrite it takes a spare slot.
    """

    def __init__(self, parts: DiffusionParts, sampler: Sampler, home: Int32Array, devices: int) -> None:
        self._parts, self._geometry, self._devices = parts, parts.blocks.geometry, devices
        self._home, self._spare, self._used = home, home[:0], 0
        bias = (sampler.params.logit_bias or {}) | {self._geometry.mask_id: _BANNED}
        self._sampler = replace(sampler, params=replace(sampler.params, logit_bias=bias))
        self._sampling = self._sampler.metadata(())
        self._attention_ends = np.fromiter(map(self._geometry.attention_end, range(len(home))), np.int32)
        self._copies: list[list[KVCopy]] = []  # for each branch, the copies to make if it wins

    def plan(self, branches: list[Canvas], window: DecodeWindow) -> LoopCoroutine[RoundInput]:
        parts, self._used = self._parts, 0
        plan = parts.cache.plan_rows(branches[0], window)
        spread = parts.blocks.spread if parts.branching.max_branches == 1 else None
        # A stale block sees no later block, since a block that has just opened has no entries from the last round.
        self._round_ends = self._attention_ends if spread == "stale" else self._attention_ends_in(window, plan)
        if spread == "stale" or (spread and self._devices > 1):
            return (yield from self._by_block(branches[0], window, plan, stale=spread == "stale"))
        return (yield from self._by_branch(branches, window, plan))

    def copies(self, winner: int) -> list[KVCopy]:
        """The copies that bring every device's cache to the state that the next round expects."""
        return self._copies[winner]

    def resample(self, canvas: Canvas, proposals: Proposals) -> Proposals:
        return resample_proposals(proposals, self._sampling_at(canvas, proposals.positions))

    def _by_branch(self, branches: list[Canvas], window: DecodeWindow, plan: RowPlan) -> LoopCoroutine[RoundInput]:
        """A task for each branch. Each device's first branch writes the home slots.

        If the rows to be cached attend only to tokens on which the branches agree, every device then has the same
        entries, and nothing is copied. Otherwise the winner's entries are copied to all.
        """
        rows, kept = plan
        horizon = int(self._round_ends[kept.start : kept.stop].max(initial=0))
        agreed = all(branch.equals(branches[0], horizon) for branch in branches[1:])
        idle = max(0, self._devices - len(branches)) if kept and agreed else 0
        parts, tasks, self._copies = self._parts, [], []
        for index, canvas in enumerate([*branches, *[branches[0]] * idle]):
            at_home = index < self._devices
            slots = self._home[rows.start : rows.stop] if at_home else (yield from self._take_spare_slots(len(rows)))
            predicted = self._positions_to_predict(canvas, window, plan)[: None if index < len(branches) else 0]
            device, segment = index % self._devices, (yield from self._segment(canvas, rows, slots, predicted))
            scorer = parts.branching.branch_scorer(index, window, parts) if 1 < len(branches) > index else None
            tasks.append(DenoiseTask(device, index, segment, predicted, scorer and (scorer, canvas)))
            own = slots[kept.start - rows.start : kept.stop - rows.start]
            self._copies.append([] if agreed else [KVCopy(device, own, self._home[kept.start : kept.stop])])
        return RoundInput(tasks)

    def _by_block(self, canvas: Canvas, window: DecodeWindow, plan: RowPlan, stale: bool) -> LoopCoroutine[RoundInput]:
        """A task for each open block, the first with the rows to cache. `stale` blocks read last round's entries."""
        shift, predicted = self._geometry.shifted, self._positions_to_predict(canvas, window, plan)
        tasks, copies = list[DenoiseTask](), list[KVCopy]()
        edges = [plan.rows.start, *(block.start for block in window.blocks[1:]), plan.rows.stop]
        for block, (start, stop) in zip(window.blocks, pairwise(edges), strict=True):
            device, home = block.start // self._geometry.block_size % self._devices, self._home[start:stop]
            slots = (yield from self._take_spare_slots(stop - start)) if stale else home
            own = predicted[((predicted - shift >= start) | (not tasks)) & (predicted - shift < stop)]
            tasks.append(
                DenoiseTask(device, 0, (yield from self._segment(canvas, range(start, stop), slots, own)), own)
            )
            copies.append(KVCopy(device, slots, home))
        if not stale:
            kept = self._home[plan.cached.start : plan.cached.stop]
            some_idle = len({task.device for task in tasks}) < self._devices
            copies = [KVCopy(tasks[0].device, kept, kept)] if some_idle and len(kept) else []
        self._copies = [copies]
        return RoundInput(tasks, exchanges_kv=not stale)

    def _segment(self, canvas: Canvas, rows: range, slots: Int32Array, predicted: Int32Array) -> LoopCoroutine[Segment]:
        sources = predicted - self._geometry.shifted
        if len(sources) and sources[0] < rows.start:  # that row is in the cache, which has no logits: compute it again
            rows = range(rows.start - 1, rows.stop)
            slots = np.concatenate(((yield from self._take_spare_slots(1)), slots))
        positions, ends = np.arange(rows.start, rows.stop, dtype=np.int32), self._round_ends[rows.start : rows.stop]
        disputed = np.arange(max(rows.stop, ends.min()), ends.max())  # the context's end, which only some rows see
        logits = any(each.reads_probs for each in self._parts) and len(predicted) > 0
        layers = self._parts.commit.attention_layers if len(predicted) else 0
        sampling = self._sampling_at(canvas, predicted)
        output_rows = (sources - rows.start).tolist()
        output_spec = OutputSpec(output_rows, sampling, logprob_stats=True, logits=logits, attention_layers=layers)
        context = np.concatenate((self._home[: rows.start], self._home[rows.stop : ends.max()]))
        mask = np.concatenate((disputed, positions)) < ends[:, None]
        return Segment(canvas.tokens[rows.start : rows.stop].tolist(), positions, slots, context, output_spec, mask)

    def _positions_to_predict(self, canvas: Canvas, window: DecodeWindow, plan: RowPlan) -> Int32Array:
        rows, observed = plan.rows, self._parts.commit.observed_positions(window)
        masks = canvas.mask_positions(rows if any(each.reads_suffix for each in self._parts) else window.span)
        computed = range(max(observed.start, rows.start + self._geometry.shifted), min(observed.stop, rows.stop))
        return np.union1d(masks, computed).astype(np.int32) if computed else masks

    def _attention_ends_in(self, window: DecodeWindow, plan: RowPlan) -> Int32Array:
        """For each position, the end of what it attends to in this round."""
        ends, geometry = np.minimum(self._attention_ends, window.end), self._geometry
        if cuts := window.fine_block_starts:
            finer = np.arange(cuts.start, window.end)
            ends[finer] = np.minimum(ends[finer], finer + cuts.step - (finer - cuts.start) % cuts.step)
        match self._parts.branching.sees_window:
            case "open":
                ends[window.span.start :] = window.end
            case "open and stored":
                ends[max(plan.rows.start, geometry.block(geometry.start).start) :] = window.end
        return ends

    def _sampling_at(self, canvas: Canvas, positions: Int32Array) -> list[SamplingMetadata]:
        """The noise is keyed by the number of filled masks, and not by the round, so every method gets the same."""
        if not self._sampling.temperature:
            return [self._sampling] * len(positions)
        keys = (derive_key(self._sampler.noise_key(position), canvas.num_filled) for position in positions.tolist())
        return [replace(self._sampling, noise_key=key) for key in keys]

    def _take_spare_slots(self, count: int) -> LoopCoroutine[Int32Array]:
        self._used += count
        if self._used > len(self._spare):
            self._spare = np.concatenate((self._spare, (yield AllocateSlots(self._used - len(self._spare)))))
        return self._spare[self._used - count : self._used]
