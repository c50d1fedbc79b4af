"""What the first rank tells the others of a pass. A context goes as its change since the pass before.

A host's part in a group of ranks. The first rank stands for the group, and the others repeat its passes.

A fleet's groups of ranks: connected, watched, and ended whole.

A rank that waits for a lost peer is inside gloo or on its GPU, where nothing reaches it reliably. So its process goes.
"""

import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.actors.distributed import Rendezvous, StoreEntries, TorchCommunicator
from outrider.actors.handle import Future, Handle, WorkerDiedError
from outrider.actors.placement import Placement
from outrider.pipelines.workers.pipeline_parallel import FloatArray, to_array
from outrider.pipelines.workers.placement import leader_of
from outrider.pipelines.workers.spec import PlacementPlan
from outrider.platform.core.errors import InputError, first_line
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Int32Array, Readout, Segment
from outrider.platform.models.sharding import UNSHARDED, Shard


class SegmentDelta(NamedTuple):
    segment: Segment  # with only the end of its context
    inputs: FloatArray | None
    earlier: int  # the segment of the last pass whose keys the context starts with
    shared: int  # how many of them


class SegmentDeltaCodec:
    """Each end has one, and they must see the same passes."""

    def __init__(self) -> None:
        self._keys: list[Int32Array] = []
        self._writers: dict[int, int] = {}  # by slot, the segment of the last pass that wrote it

    def encode(self, segments: Sequence[Segment]) -> list[SegmentDelta]:
        briefs = [self._brief(segment) for segment in segments]
        self._keys = [segment.key_slots for segment in segments]
        self._writers = {slot: index for index, segment in enumerate(segments) for slot in segment.slots.tolist()}
        return briefs

    def decode(self, briefs: Sequence[SegmentDelta]) -> list[Segment]:
        segments = [
            replace(
                segment,
                context=np.concatenate((self._keys[earlier][:shared], segment.context)) if shared else segment.context,
                input_hidden_states=None if inputs is None else torch.from_numpy(inputs),
            )
            for segment, inputs, earlier, shared in briefs
        ]
        self._keys = [segment.key_slots for segment in segments]
        return segments

    def _brief(self, segment: Segment) -> SegmentDelta:
        context, shared = segment.context, 0
        if (earlier := self._writers.get(int(context[-1]), -1) if len(context) else -1) >= 0:
            before = self._keys[earlier][: len(context)]
            differs = before != context[: len(before)]
            shared = int(differs.argmax()) if differs.any() else len(before)
        inputs = None if segment.input_hidden_states is None else to_array(segment.input_hidden_states)
        return SegmentDelta(
            replace(segment, context=context[shared:], input_hidden_states=None), inputs, earlier, shared
        )


log = logging.getLogger(__name__)

FAILURE_AGREEMENT_S = 2  # for the ranks to find that they all failed alike, and so are still in step


class RankFailure(NamedTuple):
    collectives: int  # that the rank had made in the pass
    error: str


class TensorParallelRank:
    model: Model
    shard = UNSHARDED
    _peers: TorchCommunicator | None = None
    _fault: RankFailure | None = None

    def meet(self, name: str, rank: int, ranks: int, device: str, followers: list[Handle]) -> None:
        self._name, self._followers, self._briefing = name, followers, SegmentDeltaCodec()
        self._meeting, self.shard = Rendezvous(rank, ranks, device), Shard(rank, ranks)

    def swap(self, known: StoreEntries) -> tuple[StoreEntries, bool]:
        entries, self._peers = self._meeting.exchange(known)
        self.shard = Shard(self.shard.rank, self.shard.world_size, self._peers)
        return entries, bool(self._peers)

    def ping(self) -> None:
        """An answer shows that the host lives. A rank that failed alone is as good as dead: the others wait for it."""
        if self._fault and time.monotonic() - self._failed_at > 1.5 * FAILURE_AGREEMENT_S:
            raise self._loss()

    def follow(self, briefs: list[SegmentDelta]) -> RankFailure | None:
        if not self._fault:
            with suppress(Exception), self._in_step():
                self.model.run(self._briefing.decode(briefs))
        return self._fault

    def forgive(self) -> None:
        self._fault = None

    def lead(self, model: Model, segments: Sequence[Segment]) -> list[Readout]:
        """It waits for no reply, since the pass cannot end until every rank has done its share."""
        briefs = self._briefing.encode(segments)
        replies = [follower.call("follow", briefs) for follower in self._followers]
        try:
            with self._in_step():
                return model.run(segments)
        except Exception as error:
            if not self._all_failed_alike(replies):
                raise self._loss() from error
            self.forgive()
            for follower in self._followers:
                follower.call("forgive")
            raise

    def _for_the_group(self, model: Model) -> Model:
        return TensorParallelModel(model, self, self._followers) if self._peers and not self.shard.rank else model

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """For work in which the other ranks may be waiting for this one."""
        before = self._peers.calls if self._peers else 0
        try:
            yield
        except Exception as error:
            if self._peers:
                log.debug("The %s failed", self._name, exc_info=True)
                self._fault = RankFailure(self._peers.calls - before, f"{type(error).__name__}: {first_line(error)}")
                self._failed_at = time.monotonic()
            raise

    def _all_failed_alike(self, replies: list[Future[RankFailure | None]]) -> bool:
        waiter = ThreadPoolExecutor(1, "outrider-ranks")
        faults = waiter.submit(lambda: [reply.result() for reply in replies])
        waiter.shutdown(wait=False)
        try:
            return set(faults.result(FAILURE_AGREEMENT_S)) == {self._fault}
        except TimeoutError:
            return False

    def _loss(self) -> WorkerDiedError:
        assert self._fault
        return WorkerDiedError(
            self._name, f"The {self._name} failed, and left its group waiting ({self._fault.error})."
        )


class TensorParallelModel(Model):
    """Every rank writes a token to the same slot of its own cache. The sizes in bytes are the first rank's."""

    def __init__(self, own: Model, leader: TensorParallelRank, followers: list[Handle]) -> None:
        self._own, self._leader, self._followers = own, leader, followers
        self.vocab_size, self.max_model_len, self.num_kv_slots = own.vocab_size, own.max_model_len, own.num_kv_slots
        self.weight_bytes, self.slot_bytes, self.simulated_cost = own.weight_bytes, own.slot_bytes, own.simulated_cost
        self.description = f"{own.description}, {1 + len(followers)} ranks"

    def run(self, segments: Sequence[Segment]) -> list[Readout]:
        if any(segment.output_spec.attention_layers for segment in segments):
            raise InputError("A model that is split over ranks cannot report its attention. Drop tensor_parallel.")
        return self._leader.lead(self._own, segments)

    def export_kv(self, slots: Int32Array) -> Tensor:
        theirs = [follower.call("export", slots) for follower in self._followers]
        return torch.stack([self._own.export_kv(slots).cpu(), *(part.result() for part in theirs)], 1)

    def import_kv(self, slots: Int32Array, entries: Tensor) -> None:
        own, *theirs = entries.unbind(1)
        self._own.import_kv(slots, own)
        for follower, part in zip(self._followers, theirs, strict=True):
            follower.call("restore", slots, part).result()


_PING_S = 0.5


class TensorParallelGroups:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._groups: dict[str, _Group] = {}  # by the first rank's host

    def form(self, layout: PlacementPlan, hosts: Mapping[str, Handle]) -> None:
        """Those that the layout has, and that are not connected yet."""
        for leader, seat in layout.items():
            if seat.num_ranks > 1 and not seat.rank and leader not in self._groups:
                members = {name: hosts[name] for name in layout if leader_of(name) == leader}
                self._groups[leader] = _Group(members, self._placement)
                self._groups[leader].connect(seat.device_type)

    def take_down(self, lost: WorkerDiedError, hosts: dict[str, Handle]) -> None:
        """If a rank was lost, its group ends and only the first rank is left in `hosts`, to be replaced as any host is.

        `lost` is reworded to name the rank that went first, since its peers' ends may have been seen sooner.
        """
        leader = leader_of(lost.worker_name)
        if group := self._groups.pop(leader, None):
            lost.args = group.end(lost).args
        for name in [name for name in hosts if name != leader == leader_of(name)]:
            self._placement.stop_worker(hosts.pop(name))
        lost.worker_name = leader


class _Group:
    def __init__(self, members: dict[str, Handle], placement: Placement) -> None:
        self._members, self._placement = members, placement
        self._causes: list[WorkerDiedError] = []
        for member in members.values():
            threading.Thread(target=self._watch, args=(member,), name="outrider-rank", daemon=True).start()

    def connect(self, device: str) -> None:
        leader, *followers = members = list(self._members.values())
        try:
            for call in [
                member.call("meet", name, rank, len(members), device, followers if member is leader else [])
                for rank, (name, member) in enumerate(self._members.items())
            ]:
                call.result()
            known: dict[str, bytes] = {}
            while members:
                replies = [call.result() for call in [member.call("swap", known) for member in members]]
                known |= {key: value for entries, _ in replies for key, value in entries.items()}
                members = [member for member, (_, done) in zip(members, replies, strict=True) if not done]
        except WorkerDiedError:
            raise
        except Exception as error:
            leader_name = next(iter(self._members))
            raise WorkerDiedError(leader_name, f"The ranks of the {leader_name} could not connect: {error}") from error

    def end(self, lost: WorkerDiedError) -> WorkerDiedError:
        """Returns the first cause."""
        self._causes.append(lost)
        for member in self._members.values():
            self._placement.stop_worker(member)
        return self._causes[0]

    def _watch(self, member: Handle) -> None:
        try:
            while True:
                member.call("ping").result()
                time.sleep(_PING_S)
        except WorkerDiedError as lost:
            self.end(lost)
