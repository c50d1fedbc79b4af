"""The host that holds the engine, beside the target's head."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from outrider.actors.handle import Handle, LocalHandle, WorkerDiedError
from outrider.pipelines.diffusion.replicas import DenoiserReplica
from outrider.pipelines.engine.actions import BatchedMethod
from outrider.pipelines.engine.core import EngineCore
from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.engine.outputs import EngineCoreOutputs, Piece
from outrider.pipelines.engine.request import ModelLimits, Request
from outrider.pipelines.registry.method import resolve_method
from outrider.pipelines.speculative.drafter import DrafterContext
from outrider.pipelines.speculative.loops.sequential import SequentialLoop
from outrider.pipelines.workers.base import ModelLoader
from outrider.pipelines.workers.draft import make_drafter
from outrider.pipelines.workers.spec import ModelInfo, PlacementPlan
from outrider.pipelines.workers.stage import PipelineParallelModel, StageWorker
from outrider.platform.config import DecoderConfig
from outrider.platform.core.clock import Clock
from outrider.platform.core.model import Model
from outrider.platform.core.segments import Readout, Segment
from outrider.platform.text.tokenizer import Tokenizer

OUTPUT_WAIT_S = 0.05


class TargetWorker(StageWorker):
    """The engine, beside the whole target or its last stage. It calls the other hosts itself."""

    _is_last = True

    def __init__(
        self,
        loader: ModelLoader | None,
        traced: bool,
        tokenizer: Tokenizer | None,
        clock: Clock,
        max_step_s: float | None,
    ) -> None:
        super().__init__(loader, traced)
        self._given_tokenizer, self._clock, self._max_step_s = tokenizer, clock, max_step_s
        self._run: _EngineState | None = None

    @property
    def engine(self) -> EngineCore:
        assert self._run, "the host must be started"
        return self._run.engine

    def start(self, config: DecoderConfig, layout: PlacementPlan, others: dict[str, tuple[Handle, ModelInfo]]) -> None:
        """Builds a fresh engine and drafter around the loaded models: nothing cached or learned carries over."""
        assert self._checkpoint and self._held
        (method, options), own = resolve_method(config), LocalHandle(self)
        hosts = {name: (self._watch(config, name, handle), loaded) for name, (handle, loaded) in others.items()}
        hosts["target"] = own, self._held[2]
        whole = range(self._checkpoint.num_layers)
        parts = {name: seat for name, seat in layout.items() if (seat.layers or name == "target") and not seat.rank}
        stages = [(hosts[name][0], seat.layers or whole, hosts[name][1]) for name, seat in parts.items()]
        replicas = [handle for name, (handle, _) in hosts.items() if name.startswith("denoiser")]
        model = PipelineParallelModel(self.model, stages) if len(stages) > 1 else self.model
        cast = LoopContext(
            target=BatchedMethod(LocalHandle(model), "run") if len(stages) > 1 else BatchedMethod(own, "run"),
            stages=[(BatchedMethod(handle, "run_stage"), layers) for handle, layers, _ in stages],
            checkpoint=self._checkpoint,
            prefill_chunk=config.prefill_chunk,
            timeline=self._timeline,
            replicas=[LocalHandle(DenoiserReplica(model, self._timeline)), *replicas],
        )
        cost = self.curve(model) if method.requirements(options).cost_tables else None
        resources = DrafterContext(model.vocab_size, target_cost=cost, config=config, num_layers=len(whole))
        slots = min(loaded.cache_tokens for name, (_, loaded) in hosts.items() if name != "draft")
        denoising = self._checkpoint.denoiser_spec
        room = ModelLimits(
            config.model_source, model.vocab_size, model.max_model_len, slots, bool(denoising and denoising.infills)
        )
        schedule = method.decode_loop(options, cast)
        engine = EngineCore(
            room, self._tokenizer, schedule, config.max_batch, config.prefill_chunk, self._clock, self._max_step_s
        )
        self._run = _EngineState(config, engine, cast, resources, model)
        if "draft" in others:
            self.join(others["draft"][0])
        elif method.has_drafter and "draft" not in layout:
            self.join(None)

    def join(self, draft_host: Handle | None) -> None:
        """Moves the engine to its method's schedule. With no host of its own, the drafter runs here."""
        assert self._run
        config, engine, cast, resources, model, *_ = self._run
        method, options = resolve_method(config)
        if draft_host:
            drafter = self._watch(config, "draft", draft_host)
            needs = draft_host.call("start", config, resources).result()
        else:
            local = make_drafter(config, replace(resources, target=model))
            drafter, needs = LocalHandle(local), local.needs
        cast = replace(
            cast,
            drafter=drafter,
            drafter_is_remote=bool(draft_host) and config.placement == "ray",
            drafter_prefills_in_step=bool(draft_host) and self._max_step_s is not None and not needs.anchors,
            needs=needs,
        )
        engine.set_decode_loop(method.decode_loop(options, cast))
        self._run = self._run._replace(draft_host=draft_host)

    def stop(self) -> None:
        run, self._run = self._run, None
        if run:
            run.engine.close()
            with suppress(WorkerDiedError):  # the wait lets the drafter hear of those requests before anything else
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

    def advance(self, seconds: float) -> EngineCoreOutputs:
        """Steps until there is something to return and `seconds` have passed, so that rounds need no driver.

        With nothing to return it stops a little later, so that a long prompt keeps out no arrival or cancellation.
        """
        assert self._run
        if self._run.lost:  # a stream's next call was already waiting, and the engine cannot go on
            raise self._run.lost
        engine, pieces, deadline = self.engine, list[Piece](), time.monotonic() + seconds
        try:
            while engine.has_work:
                pieces += engine.step()
                if time.monotonic() >= deadline + (0 if pieces else OUTPUT_WAIT_S):
                    break
        except WorkerDiedError as lost:
            if lost.worker_name != "draft" or self._run.cast.checkpoint.denoiser_spec:
                self._run = self._run._replace(lost=lost)
                raise
            engine.set_decode_loop(SequentialLoop(self._run.cast))
            return EngineCoreOutputs(pieces, engine.stats(), engine.scheduler_stats, lost)
        return EngineCoreOutputs(pieces, engine.stats(), engine.scheduler_stats)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        assert self._checkpoint
        return self._given_tokenizer or Tokenizer(self._checkpoint)

    def _watch(self, config: DecoderConfig, name: str, handle: Handle) -> Handle:
        return self._timeline.trace_waits(name, handle) if config.placement == "ray" else handle


class _EngineState(NamedTuple):
    config: DecoderConfig
    engine: EngineCore
    cast: LoopContext  # with no drafter
    resources: DrafterContext
    model: Model  # the whole target
    draft_host: Handle | None = None
    lost: WorkerDiedError | None = None
