"""The objects that a placement hosts: the engine beside the target, and the drafting logic beside the draft model."""

import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from outrider.actors.handle import Handle, LocalHandle
from outrider.pipelines.actions import Role
from outrider.pipelines.engine import Engine
from outrider.pipelines.method import find_method
from outrider.pipelines.outputs import Piece
from outrider.pipelines.sequence import Request
from outrider.pipelines.speculative.drafter import Drafter, Resources, Sync
from outrider.pipelines.speculative.in_turn import InTurn
from outrider.pipelines.speculative.tree import Tree
from outrider.platform import machine
from outrider.platform.config import DecoderConfig
from outrider.platform.cost import CostCurve, stored_curve
from outrider.platform.loading import load_model, plan_model, weight_type
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.tokenizer import Tokenizer


@dataclass(frozen=True)
class Loaded:
    """What a role's model turned out to be, where it runs."""

    name: str
    revision: str | None
    description: str
    backend: str
    weights: str  # the type that they are held in
    hardware: str
    device: str
    threads: int
    quantization: str | None
    weight_bytes: int
    slot_bytes: int
    cache_tokens: int

    @property
    def is_bitwise(self) -> bool:
        """Whether a row's logits are the same bits in any pass, so that no difference can be put down to rounding."""
        return self.backend == "c"


class _ModelHost:
    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig, role: Literal["target", "draft"]) -> None:
        plan = plan_model(checkpoint, config, role)
        self.model = model = load_model(checkpoint, plan)
        self._loaded = Loaded(
            name=checkpoint.name,
            revision=checkpoint.revision,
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
        )

    def describe(self) -> Loaded:
        return self._loaded

    @cached_property
    def curve(self) -> CostCurve:
        return stored_curve(self.model, self._loaded.hardware)


class DraftHost(_ModelHost):
    drafter: Drafter

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(Checkpoint(str(config.draft)), config, "draft")

    def start(self, config: DecoderConfig, resources: Resources) -> None:
        cost = self.curve if find_method(config.method).priced else None
        self.drafter = _drafter(config, replace(resources, model=self.model, draft_cost=cost))

    def propose(self, syncs: list[Sync]) -> list[Tree]:
        return self.drafter.propose(syncs)

    def release(self, sync: Sync, finished: bool) -> None:
        self.drafter.release(sync, finished)


class TargetHost(_ModelHost):
    engine: Engine  # from the first `start` on

    def __init__(self, config: DecoderConfig, tokenizer: Tokenizer | None = None) -> None:
        checkpoint = Checkpoint(config.model)
        super().__init__(checkpoint, config, "target")
        self._tokenizer = tokenizer or Tokenizer(checkpoint)

    def start(self, config: DecoderConfig, draft_host: Handle | None) -> None:
        """Builds a fresh engine and drafter around the loaded models: nothing cached or learned carries over."""
        if hasattr(self, "engine"):
            self.engine.close()  # while the drafter that knows its requests is still there
        method = find_method(config.method)
        resources = Resources(self.model.vocabulary, target_cost=self.curve if method.priced else None)
        target, drafter = Role(LocalHandle(self.model), "run"), None
        if draft_host:
            draft_host.call("start", config, resources).result()
            drafter = Role(draft_host, "propose")
        elif method.drafter:
            drafter = Role(LocalHandle(_drafter(config, resources)), "propose")
        schedule = InTurn(target, drafter, method.rule, config.prefill_chunk, method.successors)
        roles = [drafter, target] if drafter else [target]
        self.engine = Engine(self.model, self._tokenizer, roles, schedule, config.max_batch, config.prefill_chunk)

    def submit(self, requests: list[Request]) -> None:
        for request in requests:
            self.engine.submit(request)

    def cancel(self, ids: list[int]) -> None:
        for id in ids:
            self.engine.cancel(id)

    def advance(self, seconds: float) -> list[Piece]:
        """Steps until there is something to return and `seconds` have passed, so that rounds need no driver."""
        pieces: list[Piece] = []
        deadline = time.monotonic() + seconds
        while self.engine.busy and not (pieces and time.monotonic() >= deadline):
            pieces += self.engine.step()
        return pieces


def _drafter(config: DecoderConfig, resources: Resources) -> Drafter:
    method = find_method(config.method)
    assert method.drafter
    return method.drafter(method.configure(config.options), resources)
