"""What travels between the loop and the denoisers.

Turns a round's branches, or its open blocks, into segments for each device, and keeps their caches in step.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from outrider.pipelines.diffusion.canvas import Canvas, DecodeWindow, Proposals
from outrider.pipelines.diffusion.parts import BranchScorer, DiffusionParts, RowPlan
from outrider.pipelines.engine.actions import AllocateSlots, LoopCoroutine
from outrider.platform.core.segments import Int32Array, OutputSpec, SamplingMetadata, Segment
from outrider.platform.sampling.sampler import Sampler, derive_key


class DenoiseTask(NamedTuple):
    """One branch, or some blocks of one, for one device."""

    device: int
    branch: int
    segment: Segment
    positions: Int32Array  # that its wanted rows predict
    scoring: tuple[BranchScorer, Canvas] | None = None


class RoundInput(NamedTuple):
    tasks: list[DenoiseTask]
    exchanges_kv: bool = False  # whether the devices exchange keys and values at every layer


class KVCopy(NamedTuple):
    """Cache entries that go from one device to every device."""

    device: int
    source: Int32Array
    target: Int32Array


_BANNED = -1e9


class RoundPlanner:
    """Each position has a home slot, the same on every device. Rows that must not go there go to spare slots."""

    def __init__(self, parts: DiffusionParts, sampler: Sampler, home: Int32Array, devices: int) -> None:
        self._parts, self._geometry, self._devices = parts, parts.blocks.geometry, devices
        self._home, self._spare, self._used = home, home[:0], 0
        bias = (sampler.params.logit_bias or {}) | {self._geometry.mask_id: _BANNED}
        self._sampler = replace(sampler, params=replace(sampler.params, logit_bias=bias))
        self._draw = self._sampler.metadata(())
        self._reaches = np.array([self._geometry.attention_end(position) for position in range(len(home))], np.int32)
        self._copies: list[list[KVCopy]] = []  # for each branch, were it to win

    def plan(self, branches: list[Canvas], frame: DecodeWindow) -> LoopCoroutine[RoundInput]:
        parts, self._used = self._parts, 0
        view = parts.cache.plan_rows(branches[0], frame)
        spread = parts.blocks.spread if parts.branching.max_branches == 1 else None
        if spread == "stale" or (spread and self._devices > 1):
            return (yield from self._by_block(branches[0], frame, view, stale=spread == "stale"))
        return (yield from self._by_branch(branches, frame, view))

    def copies(self, winner: int) -> list[KVCopy]:
        """What brings every device's cache to the state that the next round expects."""
        return self._copies[winner]

    def resample(self, canvas: Canvas, proposals: Proposals) -> Proposals:
        from outrider.pipelines.diffusion.replicas import (
            resample_proposals,  # torch, which listing the methods does not need
        )

        return resample_proposals(proposals, self._draws(canvas, proposals.positions))

    def _by_branch(self, branches: list[Canvas], frame: DecodeWindow, view: RowPlan) -> LoopCoroutine[RoundInput]:
        """Each device's first branch writes the home slots. If the kept rows cannot tell the branches apart, every
        device thereby has them, and nothing is sent. If they can, the winner's are copied to all."""
        rows, kept, reaches = view.rows, view.cached, self._widened(frame, view)
        horizon = int(reaches[kept.start : kept.stop].max(initial=0))
        agreed = all(branch.equals(branches[0], horizon) for branch in branches[1:])
        idle = max(0, self._devices - len(branches)) if kept and agreed else 0
        tasks, self._copies = [], []
        for index, canvas in enumerate([*branches, *[branches[0]] * idle]):
            at_home = index < self._devices
            slots = self._home[rows.start : rows.stop] if at_home else (yield from self._take(len(rows)))
            wanted = self._wanted(canvas, frame, view)[: None if index < len(branches) else 0]
            task = yield from self._task(index % self._devices, index, canvas, rows, slots, wanted, reaches)
            judge = (
                self._parts.branching.branch_scorer(index, frame, self._parts) if 1 < len(branches) > index else None
            )
            tasks.append(task._replace(scoring=judge and (judge, canvas)))
            own = slots[kept.start - rows.start : kept.stop - rows.start]
            self._copies.append([] if agreed else [KVCopy(task.device, own, self._home[kept.start : kept.stop])])
        return RoundInput(tasks)

    def _by_block(self, canvas: Canvas, frame: DecodeWindow, view: RowPlan, stale: bool) -> LoopCoroutine[RoundInput]:
        """The rows to be stored go with the first open block. A stale block reads the others as of last round."""
        shift, wanted = self._geometry.shifted, self._wanted(canvas, frame, view)
        tasks, copies = list[DenoiseTask](), list[KVCopy]()
        edges = [view.rows.start, *(block.start for block in frame.blocks[1:]), view.rows.stop]
        reaches = self._reaches if stale else self._widened(frame, view)  # a block just opened has no last round
        for block, (start, stop) in zip(frame.blocks, pairwise(edges), strict=True):
            device, home = block.start // self._geometry.block_size % self._devices, self._home[start:stop]
            slots = (yield from self._take(stop - start)) if stale else home
            own = wanted[((wanted - shift >= start) | (not tasks)) & (wanted - shift < stop)]
            tasks.append((yield from self._task(device, 0, canvas, range(start, stop), slots, own, reaches)))
            copies.append(KVCopy(device, slots, home))
        if not stale:
            kept = self._home[view.cached.start : view.cached.stop]
            some_idle = len({task.device for task in tasks}) < self._devices
            copies = [KVCopy(tasks[0].device, kept, kept)] if some_idle and len(kept) else []
        self._copies = [copies]
        return RoundInput(tasks, exchanges_kv=not stale)

    def _task(
        self,
        device: int,
        branch: int,
        canvas: Canvas,
        rows: range,
        slots: Int32Array,
        wanted: Int32Array,
        reaches: Int32Array,
    ) -> LoopCoroutine[DenoiseTask]:
        sources = wanted - self._geometry.shifted
        if len(sources) and sources[0] < rows.start:  # that row is in the cache, which has no logits: compute it again
            rows, slots = range(rows.start - 1, rows.stop), np.concatenate(((yield from self._take(1)), slots))
        positions, reach = np.arange(rows.start, rows.stop, dtype=np.int32), reaches[rows.start : rows.stop]
        disputed = np.arange(max(rows.stop, reach.min()), reach.max())  # the context's end, which only some rows see
        logits = any(each.reads_probs for each in self._parts) and len(wanted) > 0
        layers = self._parts.commit.attention_layers if len(wanted) else 0
        draws = self._draws(canvas, wanted)
        segment = Segment(
            tokens=canvas.tokens[rows.start : rows.stop].tolist(),
            positions=positions,
            slots=slots,
            context=np.concatenate((self._home[: rows.start], self._home[rows.stop : reach.max()])),
            output_spec=OutputSpec(
                (sources - rows.start).tolist(), draws, logprob_stats=True, logits=logits, attention_layers=layers
            ),
            attention_mask=np.concatenate((disputed, positions)) < reach[:, None],
        )
        return DenoiseTask(device, branch, segment, wanted)

    def _wanted(self, canvas: Canvas, frame: DecodeWindow, view: RowPlan) -> Int32Array:
        rows, watched = view.rows, self._parts.commit.observed_positions(frame)
        masks = canvas.mask_positions(rows if any(each.reads_suffix for each in self._parts) else frame.span)
        computed = range(max(watched.start, rows.start + self._geometry.shifted), min(watched.stop, rows.stop))
        return np.union1d(masks, computed).astype(np.int32) if computed else masks

    def _widened(self, frame: DecodeWindow, view: RowPlan) -> Int32Array:
        """Each position's reach in this round."""
        reaches, geometry = np.minimum(self._reaches, frame.end), self._geometry
        if cuts := frame.fine_block_starts:
            finer = np.arange(cuts.start, frame.end)
            reaches[finer] = np.minimum(reaches[finer], finer + cuts.step - (finer - cuts.start) % cuts.step)
        match self._parts.branching.sees_window:
            case "open":
                reaches[frame.span.start :] = frame.end
            case "open and stored":
                reaches[max(view.rows.start, geometry.block(geometry.start).start) :] = frame.end
        return reaches

    def _draws(self, canvas: Canvas, positions: Int32Array) -> list[SamplingMetadata]:
        """The noise depends on how many masks are filled, and never on the round, which depends on the method."""
        if not self._draw.temperature:
            return [self._draw] * len(positions)
        keys = (derive_key(self._sampler.noise_key(position), canvas.num_filled) for position in positions.tolist())
        return [replace(self._draw, noise_key=key) for key in keys]

    def _take(self, count: int) -> LoopCoroutine[Int32Array]:
        self._used += count
        if self._used > len(self._spare):
            self._spare = np.concatenate((self._spare, (yield AllocateSlots(self._used - len(self._spare)))))
        return self._spare[self._used - count : self._used]
