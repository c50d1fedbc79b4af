"""The objects that a placement hosts: a stage of the target, a further denoiser, and the drafter."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from outrider.actors.handle import Future, Handle
from outrider.pipelines.budget import Surveyor
from outrider.pipelines.diffusion.canvas import Floats, Passage
from outrider.pipelines.diffusion.replicas import Replica
from outrider.pipelines.diffusion.scorer import Scorer
from outrider.pipelines.heads.finding import Draft
from outrider.pipelines.heads.head import Head
from outrider.pipelines.layout import Seat
from outrider.pipelines.loaded import Loaded
from outrider.pipelines.method import resolve
from outrider.pipelines.ranks.member import Member
from outrider.pipelines.speculative.drafter import Drafter, Needs, Resources, Sync
from outrider.pipelines.speculative.tree import Tree
from outrider.pipelines.staged_model import run_stage
from outrider.pipelines.stages import Hop, Passed
from outrider.pipelines.timeline import Event, Timeline
from outrider.platform import machine
from outrider.platform.config import DecoderConfig
from outrider.platform.cost import CostCurve, CurveKey, stored_curve
from outrider.platform.errors import OutriderError
from outrider.platform.flops import flops_per_token
from outrider.platform.loading import ModelPlan, load_model, plan_model, weight_type
from outrider.platform.model import Model
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.identity import model_identity
from outrider.platform.prices import Prices, measure_prices
from outrider.platform.segments import Ids

log = logging.getLogger(__name__)

Loader = Callable[[Checkpoint, ModelPlan, range | None], Model]  # `load_model`, or one that makes a stand-in


@dataclass(frozen=True)
class Fenced:
    """One engine's handle to a host. Once the host has heard from a later engine, it refuses this one's calls."""

    handle: Handle
    epoch: int

    @property
    def traffic(self) -> int:
        return self.handle.traffic

    def call(self, method: str, *args: Any) -> Future[Any]:
        return self.handle.call("serve", self.epoch, method, args)


class ModelHost(Member, Surveyor):
    """Holds one model, or one stage, at a time."""

    def __init__(self, loader: Loader | None, traced: bool) -> None:
        super().__init__()
        self._loader, self._timeline = loader or load_model, Timeline(traced)
        self._checkpoint: Checkpoint | None = None
        self._held: tuple[ModelPlan, range | None, Loaded] | None = None
        self._draft = Draft(None)
        self._head: Head | None = None
        self._epoch = 0

    def serve(self, epoch: int, method: str, args: tuple[Any, ...]) -> Any:
        """An engine that was given up for dead may wake, and must not write to its successor's slots."""
        if epoch < self._epoch:
            raise OutriderError("This engine has been replaced.")
        self._epoch = epoch
        return getattr(self._servant, method)(*args)

    @property
    def _servant(self) -> object:
        return self

    def load(self, config: DecoderConfig, seat: Seat) -> Loaded:
        """Does nothing if it already holds just that."""
        if seat.role == "draft" and (draft := Draft.of(config)) != self._draft:
            self.unload()
            self._head, self._draft = self.head(config), draft
        head, source = self._head, self._draft.source or config.model_source
        checkpoint = self._checkpoint = head.shape if head else self.checkpoint(source)
        plan = plan_model(checkpoint, seat.configure(config), seat.role, seat.sharers, seat.part, shard=self.shard)
        if self._held and self._held[:2] == (plan, seat.layers):
            return self._held[2]
        self.unload()  # before the next one takes its memory
        with self._in_step():
            model = head.load(plan) if head else self._loader(checkpoint, plan, seat.layers)
        self.model = model = self._for_the_group(model)
        loaded = Loaded(
            name=source.name,
            revision=head.files.revision if head else checkpoint.revision,
            description=model.description,
            backend=plan.backend,
            weights=weight_type(checkpoint, plan),
            hardware=machine.device_name(plan.device),
            device=plan.device,
            threads=plan.threads,
            quantization=plan.quantization,
            weight_bytes=model.weight_bytes,
            slot_bytes=model.slot_bytes,
            cache_tokens=model.capacity,
            flops_per_token=head.flops_per_token if head else flops_per_token(checkpoint),
            ranks=seat.ranks,
        )
        self._held = plan, seat.layers, loaded
        return loaded

    def keep_only(self, seat: Seat | None) -> None:
        if not self._held:
            return
        plan, layers, _ = self._held
        if not seat or seat.layers != layers or seat.cache_tokens not in (None, plan.capacity):
            self.unload()

    def unload(self) -> None:
        held, self._held = self._held, None
        vars(self).pop("model", None)
        if held and held[0].device == "cuda":  # or torch keeps the memory from the device's other processes
            gc.collect()
            torch.cuda.empty_cache()

    def curve(self, model: Model) -> CostCurve:
        return stored_curve(model, self._curve_key())

    def prices(self) -> Prices:
        return measure_prices(self.model, self._curve_key())

    def _curve_key(self) -> CurveKey:
        assert self._held and self._checkpoint
        identity = model_identity(self._head.files.source) if self._head else self._checkpoint.identity
        return CurveKey(self._held[2].hardware, identity)

    def timeline(self) -> list[Event]:
        """What has happened since the last time that it was asked."""
        events, self._timeline.events = self._timeline.events, []
        return events


class StageHost(ModelHost):
    _is_last = False

    def run_stage(self, hops: list[Hop]) -> list[Passed]:
        with self._timeline.computing("stage", rows=sum(len(hop.segment) for hop in hops)):
            return run_stage(self.model, hops, self._is_last)

    def export(self, slots: Ids) -> Tensor:
        return self.model.export(slots).cpu()

    def restore(self, slots: Ids, entries: Tensor) -> None:
        self.model.load(slots, entries)


class DenoiserHost(ModelHost):
    """A further copy of a diffusion model."""

    @cached_property
    def _servant(self) -> Replica:
        return Replica(self.model, self._timeline)

    def unload(self) -> None:
        vars(self).pop("_servant", None)
        super().unload()


class DraftHost(ModelHost):
    drafter: Drafter  # from `start` to `stop`
    scorer: Scorer  # in its place, for a diffusion model

    def start(self, config: DecoderConfig, resources: Resources) -> Needs:
        if not resolve(config)[0].drafter:
            self.scorer = Scorer(self.model)
            return Needs()
        cost = self.curve(self.model) if resolve(config)[0].priced else None
        self.drafter = make_drafter(config, replace(resources, model=self.model, head=self._head, draft_cost=cost))
        return self.drafter.needs

    def stop(self) -> None:
        vars(self).pop("drafter", None)
        vars(self).pop("scorer", None)

    def score(self, passages: list[Passage]) -> list[Floats]:
        with self._timeline.computing("score", sequences=len(passages)):
            return self.scorer(passages)

    def read(self, syncs: list[Sync]) -> None:
        with _logged("read a prompt"), self._timeline.computing("read the prompt", sequences=len(syncs)):
            self.drafter.read(syncs)

    def propose(self, syncs: list[Sync]) -> list[Tree]:
        with self._timeline.computing("draft", sequences=len(syncs)):
            return self.drafter.propose(syncs)

    def prepare(self, sequences: list[int]) -> None:
        with _logged("prepare"), self._timeline.computing("prepare", sequences=len(sequences)):
            self.drafter.prepare(sequences)

    def release(self, sync: Sync, finished: bool) -> None:
        self.drafter.release(sync, finished)


@contextmanager
def _logged(doing: str) -> Iterator[None]:
    """For calls that nobody waits for, whose errors would otherwise go unseen."""
    try:
        yield
    except Exception:
        log.exception("The drafter failed to %s", doing)


def make_drafter(config: DecoderConfig, resources: Resources) -> Drafter:
    method, options = resolve(config)
    assert method.drafter
    return method.drafter(options, resources)
