"""The executor, which starts the workers of one engine, loads their models, and replaces any worker that dies."""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from outrider.actors.factory import open_placement
from outrider.actors.handle import Future, Handle, WorkerDiedError, run_in_thread
from outrider.actors.placement import Placement, Timeouts
from outrider.actors.supervisor import Supervisor
from outrider.pipelines.engine.actions import DecodeLoop
from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.engine.outputs import EngineCoreOutputs
from outrider.pipelines.engine.request import Request
from outrider.pipelines.engine.timeline import TimelineEvent
from outrider.pipelines.registry.method import install_plugins
from outrider.pipelines.workers.base import FencedHandle, ModelLoader
from outrider.pipelines.workers.memory_plan import MemoryPlanner
from outrider.pipelines.workers.placement import needed_devices
from outrider.pipelines.workers.spec import DRAFT, PREFILL, TARGET, ModelInfo, PlacementPlan, WorkerSpec
from outrider.pipelines.workers.tensor_parallel import TensorParallelGroup
from outrider.pipelines.workers.weight_cache import WeightCache
from outrider.platform.checkpoints.source import ModelSource
from outrider.platform.config import DecoderConfig
from outrider.platform.core.clock import Clock
from outrider.platform.core.errors import OutriderError, first_line
from outrider.platform.core.model import Model
from outrider.platform.settings.plugin_files import PluginFile
from outrider.platform.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_OPTIONAL_WORKERS = {DRAFT: "drafter", PREFILL: "prefill worker"}  # what a message calls each


@dataclass(frozen=True)
class ExecutorOverrides:
    """What the server, measurements, training and tests may change about how workers run."""

    loaders: Mapping[str, ModelLoader] = field(default_factory=dict)  # by role, in place of `load_model`
    traced: bool = False  # whether the workers record a timeline
    placement: Callable[[], Placement] | None = None  # in place of the placement that the config names
    clock: Clock = field(default_factory=Clock)
    share_gpu: bool = False  # whether to leave GPU memory for another engine
    max_step_s: float | None = None  # prefill chunks shrink to keep a step this short, while other sequences run
    decode_loop: Callable[[LoopContext], DecodeLoop] | None = None  # in place of the method's own loop
    weight_cache: WeightCache = field(default_factory=WeightCache)  # local decoders with the same one share weights


class Executor:
    """Owns the workers of one engine, and implements `EngineProtocol` by calling the worker that holds the engine.

    One thread at a time may use an executor. With remote workers, any thread may call `close`, which ends all waits.
    """

    memory_planner: MemoryPlanner | None = None  # without a planner, the plan must already have its cache sizes

    def __init__(
        self, config: DecoderConfig, tokenizer: Tokenizer, overrides: ExecutorOverrides, parent: Self | None = None
    ) -> None:
        """With a `parent`, this executor uses the parent's devices, and its actors last until the parent is closed."""
        heartbeat_s = config.actor_timeout_s / (2 if config.tensor_parallel > 1 else 1)  # one rank stalls its group
        timeouts = Timeouts(heartbeat_s, config.autoscale_timeout_s)
        self._rank_timeouts = heartbeat_s, config.actor_timeout_s
        make_placement = overrides.placement or partial(open_placement, config.placement, timeouts)
        self.placement: Placement = parent.placement if parent else make_placement()
        self._owns_placement = parent is None
        self._config, self.overrides, self.plan = config, overrides, PlacementPlan()
        self.is_remote = config.placement == "ray" and not overrides.placement
        self._tokenizer = None if self.is_remote else tokenizer
        self.workers: dict[str, Handle] = {}  # the live workers, including those that only an earlier plan used
        self.model_info: dict[str, ModelInfo] = {}  # for the workers of the current plan
        self.loading: dict[str, futures.Future[ModelInfo]] = {}  # optional workers' replacements, not yet in `workers`
        self._supervisors: dict[str, Supervisor] = {}
        self._groups: dict[str, TensorParallelGroup] = {}  # by the name of rank 0
        self._leaders: dict[str, str] = {}  # each worker's rank 0, which is the worker itself without ranks
        self._reserved: set[str] = parent._reserved if parent else set()
        self._advances: deque[Future[EngineCoreOutputs]] = deque()
        self._widest_batch, self._epoch, self._closed = config.max_batch, 0, False

    def start(self, config: DecoderConfig, plan: PlacementPlan) -> None:
        """Starts and loads whichever workers are missing, and builds a fresh engine."""
        self._config, self.plan = config, plan
        self._widest_batch = max(self._widest_batch, config.max_batch)
        self.reserve(plan)
        futures.wait(self.loading.values())  # or a load of the old plan could come after that of the new one
        self.workers |= {name: self._supervisors[name].start() for name in self.loading}
        self.loading.clear()
        while True:
            try:
                return self._start_engine(list(plan))
            except WorkerDiedError as error:
                self._remove_dead(error)

    def recover(self, error: WorkerDiedError) -> None:
        """Replaces a dead worker and builds a fresh engine. Raises if the worker has died too often.

        The engine does not wait for an optional worker.
        """
        optional = {name for name, spec in self.plan.items() if spec.is_optional}
        while True:
            if error.worker_name in optional:
                self._replace_optional(error)
            else:
                self._remove_dead(error)
            try:
                return self._start_engine([name for name in self.plan if name not in optional or name in self.workers])
            except WorkerDiedError as again:
                error = again

    @property
    def num_kv_slots(self) -> int:
        return self.model_info[TARGET].cache_tokens

    def submit(self, requests: list[Request]) -> None:
        self._call_target("submit", requests)

    def abort(self, ids: list[int]) -> None:
        self._call_target("abort", ids)

    def advance(self, seconds: float) -> EngineCoreOutputs:
        for name in [name for name, load in self.loading.items() if load.done()]:
            self._attach_optional(name)
        # A stream returns every round. With a second call queued, the engine does not idle while the first is read.
        while len(self._advances) < (2 if self.is_remote and not seconds else 1):
            self._advances.append(self.workers[TARGET].call("advance", seconds))
        outputs = self._advances.popleft().result()
        if outputs.lost and outputs.lost.worker_name in self.workers:
            self._replace_optional(outputs.lost)
        return outputs

    def check_health(self) -> None:
        """Raises `WorkerDiedError` if a worker has died."""
        for name in self.plan.keys() & self.workers.keys():
            self.workers[name].call("ping").result()

    def load_draft_model(self, source: ModelSource) -> Model:
        """Loads other weights for a draft worker in this process. Any thread may call this, while the engine runs."""
        assert not self.is_remote
        return self.workers[DRAFT].call("load_replacement", source).result()

    def replace_draft_model(self, model: Model) -> None:
        """Starts a new drafter around that model. The engine must have no request, and keeps its prefix cache."""
        self.workers[DRAFT].call("set_model", model).result()
        self._call_target("attach_drafter", self.fenced_handle(DRAFT))

    def timeline(self) -> dict[str, list[TimelineEvent]]:
        return {name: self.workers[name].call("timeline").result() for name in self.plan if name in self.workers}

    def close(self) -> None:
        self._closed = True
        if not self.is_remote and TARGET in self.workers:
            self._call_target("stop")  # the engine and its worker refer to each other, which would keep the weights
        if self._owns_placement:
            self.placement.close()
        if not self.is_remote:
            self.workers.clear()
            self._supervisors.clear()

    def reserve(self, plan: PlacementPlan) -> None:
        """Reserves the plan's devices, unless they are reserved already."""
        if {spec.device for spec in plan.values()} - self._reserved:
            needed = needed_devices(self._config, plan, self.placement.free_cpus)
            self.placement.reserve({name: device for name, device in needed.items() if name not in self._reserved})
            self._reserved |= needed.keys()

    def _call_target(self, method: str, *args: Any) -> Any:
        return self.workers[TARGET].call(method, *args).result()

    def _start_engine(self, names: list[str]) -> None:
        self._advances.clear()
        self._epoch += 1
        if TARGET in self.workers:
            self._call_target("stop")
        for name in names:
            if name not in self.workers:
                self.workers[name] = self._prepare_start(name).start()
        if self.memory_planner:
            self.memory_planner.allocate(self.workers, self.placement, self._widest_batch)
            self.plan = self.memory_planner.with_cache_sizes(self.plan)
        for name, worker in self.workers.items():  # before any load, since another worker may need the memory
            if name in self.plan or name != DRAFT:  # an unused draft model stays loaded, as the memory plan expects
                worker.call("unload_if_stale", self.plan.get(name)).result()
        for leader, spec in self.plan.items():
            if spec.num_ranks > 1 and not spec.rank and leader not in self._groups:
                members = {name: self.workers[name] for name in self.plan if self._leaders.get(name) == leader}
                self._groups[leader] = TensorParallelGroup(members, self.placement, *self._rank_timeouts)
                self._groups[leader].connect(spec.device_type)
        loads = {name: self.workers[name].call("load", *self._load_args(name)) for name in names if name in self.plan}
        self.model_info = {name: load.result() for name, load in loads.items()}
        others = {name: (self.fenced_handle(name), info) for name, info in self.model_info.items() if name != TARGET}
        self._call_target("start", self._config, self.plan, others)

    def fenced_handle(self, name: str) -> FencedHandle:
        """The handle by which the current engine calls a worker."""
        return FencedHandle(self.workers[name], self._epoch)

    def _load_args(self, name: str) -> tuple[DecoderConfig, WorkerSpec]:
        """Sizes the cache for the widest batch so far, so that a narrower batch causes no reload."""
        return replace(self._config, max_batch=self._widest_batch), self.plan[name]

    def _prepare_start(self, name: str) -> Supervisor:
        """Logs that a worker is about to load, and returns the supervisor that starts it."""
        spec = self.plan[name]
        part = f", layers {spec.layers[0]} to {spec.layers[-1]}" if spec.layers else ""
        log.info("Loading %s%s%s", spec.model, part, f", rank {spec.rank}" if spec.num_ranks > 1 else "")
        if name not in self._supervisors:
            args = self._config.plugins, spec.worker_class, self.overrides, self._tokenizer
            self._supervisors[name] = Supervisor(self.placement, name, _make_worker, *args, device=spec.device)
            self._leaders[name] = spec.leader or name
        return self._supervisors[name]

    def _remove_dead(self, error: WorkerDiedError) -> None:
        """Stops a dead worker and its tensor-parallel group, so that they start anew. Raises if they may not."""
        leader = self._leaders.get(error.worker_name, error.worker_name)
        # Report the rank that died first, although the death of one of its peers may have been noticed sooner.
        first = self._groups.pop(leader).stop(error) if leader in self._groups else error
        error.args, error.worker_name = first.args, leader
        for name in [name for name in self.workers if name != leader == self._leaders[name]]:
            del self.workers[name]
            self._supervisors[name].stop()
        if self._closed or not self.workers.pop(leader, None):
            raise OutriderError(str(error))
        self._supervisors[leader].record_death(error)

    def _replace_optional(self, error: WorkerDiedError) -> None:
        """Loads a new draft or prefill worker in the background, while the engine decodes without one."""
        name = error.worker_name
        try:
            self._remove_dead(error)
        except OutriderError as final:
            log.warning("%s Decoding goes on without a %s.", final, _OPTIONAL_WORKERS[name])
            return
        supervisor, load_args = self._prepare_start(name), self._load_args(name)
        self.loading[name] = run_in_thread(  # even the start may wait, for Ray to move the device off a lost node
            lambda: supervisor.start().call("load", *load_args).result(), "outrider-worker-load"
        )

    def _attach_optional(self, name: str) -> None:
        self.workers[name], loaded = self._supervisors[name].start(), self.loading.pop(name)
        try:
            self.model_info[name] = loaded.result()
            if name == PREFILL:
                self._call_target("attach_prefill_worker", self.fenced_handle(name), self.model_info[name])
            else:
                self._call_target("attach_drafter", self.fenced_handle(name))
        except Exception as error:  # whatever the worker's error is, the engine still works without it
            if isinstance(error, WorkerDiedError) and error.worker_name != name:
                raise
            problem = f"A new {_OPTIONAL_WORKERS[name]} could not start ({first_line(error)})."
            self._replace_optional(WorkerDiedError(name, problem))


def _make_worker(plugins: Sequence[PluginFile], worker_class: type[Any], *args: Any) -> object:
    """Runs in the worker's process, which must first know the plug-ins' methods and heads."""
    install_plugins(plugins)
    return worker_class(*args)
