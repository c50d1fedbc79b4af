"""The objects that a placement hosts: a stage of the target, a further denoiser, and the drafter."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from outrider.actors.handle import Future, Handle
from outrider.pipelines.engine.timeline import Timeline, TimelineEvent
from outrider.pipelines.speculative.head_detection import DraftSource
from outrider.pipelines.workers.memory_plan import MemoryEstimator
from outrider.pipelines.workers.spec import ModelInfo, WorkerSpec
from outrider.pipelines.workers.tensor_parallel import TensorParallelRank
from outrider.platform.backends.loader import ModelPlan, load_model, plan_model, weight_format
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.identity import model_identity
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import OutriderError
from outrider.platform.core.model import Model
from outrider.platform.models.draft.head import DraftHead
from outrider.platform.profiling import machine
from outrider.platform.profiling.cost import CostKey, CostTable, ModelProfile, cached_cost_table, measure_model_profile
from outrider.platform.profiling.flops import flops_per_token

ModelLoader = Callable[[Checkpoint, ModelPlan, range | None], Model]  # `load_model`, or one that makes a stand-in


@dataclass(frozen=True)
class FencedHandle:
    """One engine's handle to a host. Once the host has heard from a later engine, it refuses this one's calls."""

    handle: Handle
    epoch: int

    @property
    def traffic(self) -> int:
        return self.handle.traffic

    def call(self, method: str, *args: Any) -> Future[Any]:
        return self.handle.call("serve", self.epoch, method, args)


class ModelWorker(TensorParallelRank, MemoryEstimator):
    """Holds one model, or one stage, at a time."""

    def __init__(self, loader: ModelLoader | None, traced: bool) -> None:
        super().__init__()
        self._loader, self._timeline = loader or load_model, Timeline(traced)
        self._checkpoint: Checkpoint | None = None
        self._held: tuple[ModelPlan, range | None, ModelInfo] | None = None
        self._draft = DraftSource(None)
        self._head: DraftHead | None = None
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

    def load(self, config: DecoderConfig, seat: WorkerSpec) -> ModelInfo:
        """Does nothing if it already holds just that."""
        if seat.role == "draft" and (draft := DraftSource.of(config)) != self._draft:
            self.unload()
            self._head, self._draft = self.head(config), draft
        head, source = self._head, self._draft.source or config.model_source
        checkpoint = self._checkpoint = head.checkpoint if head else self.checkpoint(source)
        plan = plan_model(
            checkpoint,
            seat.worker_config(config),
            seat.role,
            seat.concurrent_workers,
            seat.layer_fraction,
            shard=self.shard,
        )
        if self._held and self._held[:2] == (plan, seat.layers):
            return self._held[2]
        self.unload()  # before the next one takes its memory
        with self._in_step():
            model = head.load(plan) if head else self._loader(checkpoint, plan, seat.layers)
        self.model = model = self._for_the_group(model)
        loaded = ModelInfo(
            name=source.name,
            revision=head.files.revision if head else checkpoint.revision,
            description=model.description,
            backend=plan.backend,
            weights=weight_format(checkpoint, plan),
            hardware=machine.device_name(plan.device),
            device=plan.device,
            threads=plan.threads,
            quantization=plan.quantization,
            weight_bytes=model.weight_bytes,
            slot_bytes=model.slot_bytes,
            cache_tokens=model.num_kv_slots,
            flops_per_token=head.flops_per_token if head else flops_per_token(checkpoint),
            ranks=seat.num_ranks,
        )
        self._held = plan, seat.layers, loaded
        return loaded

    def keep_only(self, seat: WorkerSpec | None) -> None:
        if not self._held:
            return
        plan, layers, _ = self._held
        if not seat or seat.layers != layers or seat.cache_tokens not in (None, plan.num_kv_slots):
            self.unload()

    def unload(self) -> None:
        held, self._held = self._held, None
        vars(self).pop("model", None)
        if held and held[0].device == "cuda":  # or torch keeps the memory from the device's other processes
            gc.collect()
            torch.cuda.empty_cache()

    def curve(self, model: Model) -> CostTable:
        return cached_cost_table(model, self._curve_key())

    def prices(self) -> ModelProfile:
        return measure_model_profile(self.model, self._curve_key())

    def _curve_key(self) -> CostKey:
        assert self._held and self._checkpoint
        identity = model_identity(self._head.files.source) if self._head else self._checkpoint.identity
        return CostKey(self._held[2].hardware, identity)

    def timeline(self) -> list[TimelineEvent]:
        """What has happened since the last time that it was asked."""
        events, self._timeline.events = self._timeline.events, []
        return events
