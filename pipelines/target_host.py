"""The host that holds the engine, beside the target's head."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from outrider.actors.handle import Handle, LocalHandle, RoleLost
from outrider.pipelines.actions import Role
from outrider.pipelines.diffusion.replicas import Replica
from outrider.pipelines.engine import Engine
from outrider.pipelines.layout import Layout
from outrider.pipelines.loaded import Loaded
from outrider.pipelines.method import resolve
from outrider.pipelines.outputs import Load, Piece, Stats
from outrider.pipelines.roles import Loader, StageHost, make_drafter
from outrider.pipelines.schedules.cast import Cast
from outrider.pipelines.schedules.in_turn import InTurn
from outrider.pipelines.sequence import Request, Room
from outrider.pipelines.speculative.drafter import Resources
from outrider.pipelines.staged_model import StagedModel
from outrider.platform.clock import Clock
from outrider.platform.config import DecoderConfig
from outrider.platform.model import Model
from outrider.platform.segments import Readout, Segment
from outrider.platform.tokenizer import Tokenizer

SILENCE_S = 0.05


class Report(NamedTuple):
    pieces: list[Piece]
    stats: dict[int, Stats]  # of the requests that are still running
    load: Load
    lost: RoleLost | None = None  # the drafter, if the engine has had to go on without it


class TargetHost(StageHost):
    """The engine, beside the whole target or its last stage. It calls the other hosts itself."""

    _is_last = True

    def __init__(
        self, loader: Loader | None, traced: bool, tokenizer: Tokenizer | None, clock: Clock, max_step_s: float | None
    ) -> None:
        super().__init__(loader, traced)
        self._given_tokenizer, self._clock, self._max_step_s = tokenizer, clock, max_step_s
        self._run: _Run | None = None

    @property
    def engine(self) -> Engine:
        assert self._run, "the host must be started"
        return self._run.engine

    def start(self, config: DecoderConfig, layout: Layout, others: dict[str, tuple[Handle, Loaded]]) -> None:
        """Builds a fresh engine and drafter around the loaded models: nothing cached or learned carries over."""
        assert self._checkpoint and self._held
        (method, options), own = resolve(config), LocalHandle(self)
        hosts = {name: (self._watch(config, name, handle), loaded) for name, (handle, loaded) in others.items()}
        hosts["target"] = own, self._held[2]
        whole = range(self._checkpoint.layers)
        parts = {name: seat for name, seat in layout.items() if (seat.layers or name == "target") and not seat.rank}
        stages = [(hosts[name][0], seat.layers or whole, hosts[name][1]) for name, seat in parts.items()]
        replicas = [handle for name, (handle, _) in hosts.items() if name.startswith("denoiser")]
        model = StagedModel(self.model, stages) if len(stages) > 1 else self.model
        cast = Cast(
            target=Role(LocalHandle(model), "run") if len(stages) > 1 else Role(own, "run"),
            stages=[(Role(handle, "run_stage"), layers) for handle, layers, _ in stages],
            checkpoint=self._checkpoint,
            chunk=config.prefill_chunk,
            timeline=self._timeline,
            replicas=[LocalHandle(Replica(model, self._timeline)), *replicas],
        )
        cost = self.curve(model) if method.priced else None
        resources = Resources(model.vocabulary, target_cost=cost, config=config, layers=len(whole))
        slots = min(loaded.cache_tokens for name, (_, loaded) in hosts.items() if name != "draft")
        denoising = self._checkpoint.denoising
        room = Room(config.model_source, model.vocabulary, model.window, slots, bool(denoising and denoising.infills))
        schedule = InTurn(cast) if method.drafter else method.schedule(options, cast)
        engine = Engine(
            room, self._tokenizer, schedule, config.max_batch, config.prefill_chunk, self._clock, self._max_step_s
        )
        self._run = _Run(config, engine, cast, resources, model)
        if "draft" in others:
            self.join(others["draft"][0])
        elif method.drafter and "draft" not in layout:
            self.join(None)

    def join(self, draft_host: Handle | None) -> None:
        """Moves the engine to its method's schedule. With no host of its own, the drafter runs here."""
        assert self._run
        config, engine, cast, resources, model, *_ = self._run
        method, options = resolve(config)
        if draft_host:
            drafter = self._watch(config, "draft", draft_host)
            needs = draft_host.call("start", config, resources).result()
        else:
            local = make_drafter(config, replace(resources, target=model))
            drafter, needs = LocalHandle(local), local.needs
        cast = replace(
            cast,
            drafter=drafter,
            apart=bool(draft_host) and config.placement == "ray",
            drafter_prefills_in_step=bool(draft_host) and self._max_step_s is not None and not needs.anchors,
            needs=needs,
            rule=method.rule,
            logits=method.logits,
            hidden=method.hidden,
            lossy=method.exactness == "lossy",
            successors=method.successors,
        )
        engine.reschedule(method.schedule(options, cast))
        self._run = self._run._replace(draft_host=draft_host)

    def stop(self) -> None:
        run, self._run = self._run, None
        if run:
            run.engine.close()
            with suppress(RoleLost):  # the wait lets the drafter hear of those requests before anything else
                if run.draft_host:
                    run.draft_host.call("stop").result()

    def run(self, segments: list[Segment]) -> list[Readout]:
        with self._timeline.computing("pass", rows=sum(map(len, segments))):
            return self.model.run(segments)

    def submit(self, requests: list[Request]) -> None:
        self.engine.submit(*requests)

    def cancel(self, ids: list[int]) -> None:
        for id in ids:
            self.engine.cancel(id)

    def advance(self, seconds: float) -> Report:
        """Steps until there is something to return and `seconds` have passed, so that rounds need no driver.

        With nothing to return it stops a little later, so that a long prompt keeps out no arrival or cancellation.
        """
        assert self._run
        if self._run.lost:  # a stream's next call was already waiting, and the engine cannot go on
            raise self._run.lost
        engine, pieces, deadline = self.engine, list[Piece](), time.monotonic() + seconds
        try:
            while engine.busy:
                pieces += engine.step()
                if time.monotonic() >= deadline + (0 if pieces else SILENCE_S):
                    break
        except RoleLost as lost:
            if lost.role != "draft" or self._run.cast.checkpoint.denoising:
                self._run = self._run._replace(lost=lost)
                raise
            engine.reschedule(InTurn(self._run.cast))
            return Report(pieces, engine.stats(), engine.load, lost)
        return Report(pieces, engine.stats(), engine.load)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        assert self._checkpoint
        return self._given_tokenizer or Tokenizer(self._checkpoint)

    def _watch(self, config: DecoderConfig, name: str, handle: Handle) -> Handle:
        return self._timeline.watch(name, handle) if config.placement == "ray" else handle


class _Run(NamedTuple):
    config: DecoderConfig
    engine: Engine
    cast: Cast  # with no drafter
    resources: Resources
    model: Model  # the whole target
    draft_host: Handle | None = None
    lost: RoleLost | None = None
