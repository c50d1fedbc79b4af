"""A decoder's hosts: placed, loaded, and replaced when they are lost."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future as Outcome
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from outrider.actors.factory import open_placement
from outrider.actors.handle import Future, Handle, WorkerDiedError
from outrider.actors.placement import Placement, Timeouts
from outrider.pipelines.engine.outputs import EngineCoreOutputs
from outrider.pipelines.engine.request import Request
from outrider.pipelines.engine.timeline import TimelineEvent
from outrider.pipelines.registry.method import find_method, install_plugins
from outrider.pipelines.speculative.head_detection import DraftSource
from outrider.pipelines.workers.base import FencedHandle, ModelLoader
from outrider.pipelines.workers.diffusion import DenoiserWorker
from outrider.pipelines.workers.draft import DraftWorker
from outrider.pipelines.workers.memory_plan import MemoryPlanner
from outrider.pipelines.workers.placement import needed_devices
from outrider.pipelines.workers.spec import ModelInfo, PlacementPlan
from outrider.pipelines.workers.stage import StageWorker
from outrider.pipelines.workers.target import TargetWorker
from outrider.pipelines.workers.tensor_parallel import TensorParallelGroups
from outrider.platform.config import DecoderConfig
from outrider.platform.core.clock import Clock
from outrider.platform.core.errors import OutriderError, first_line
from outrider.platform.settings.plugin_files import PluginFile
from outrider.platform.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MAX_REPLACEMENTS, REPLACEMENT_WINDOW_S = 3, 600  # for each host. One that keeps dying has a cause that will not pass


@dataclass(frozen=True)
class ExecutorOverrides:
    """What a server, measurements and tests may change about a fleet."""

    loaders: Mapping[str, ModelLoader] = field(default_factory=dict)  # by role
    traced: bool = False
    placement: Callable[[], Placement] | None = None
    clock: Clock = field(default_factory=Clock)
    share_gpu: bool = False  # of a GPU's memory, which another engine will use too
    max_step_s: float | None = None  # the time that prefill should keep a step under, while other sequences run


class _LoadingWorker(NamedTuple):
    """A drafter that is still loading."""

    host: Handle
    loaded: Outcome[ModelInfo]


class Executor:
    """One thread at a time may use it. If it is remote, `close` may come from any, and ends that thread's waits."""

    def __init__(
        self,
        config: DecoderConfig,
        tokenizer: Tokenizer,
        rigging: ExecutorOverrides,
        beside: "Executor | None" = None,
        budget: MemoryPlanner | None = None,
    ) -> None:
        """With `beside`, it uses that fleet's devices, and its actors last until that one is closed."""
        frozen_s = config.actor_timeout_s / (2 if config.tensor_parallel > 1 else 1)  # one rank holds up many devices
        patience = Timeouts(frozen_s, config.autoscale_timeout_s)
        make = rigging.placement or partial(open_placement, config.placement, patience)
        self.placement: Placement = beside.placement if beside else make()
        self._owns_placement = beside is None
        self._budget, self._groups = budget, TensorParallelGroups(self.placement)
        self._config, self.overrides, self.plan = config, rigging, PlacementPlan()
        self.is_remote = config.placement == "ray" and not rigging.placement
        self._tokenizer = None if self.is_remote else tokenizer
        self.workers: dict[str, Handle] = {}
        self.model_info: dict[str, ModelInfo] = {}  # by host, in the present layout
        self._reserved: set[str] = beside._reserved if beside else set()
        self._losses: deque[tuple[str, float]] = deque()
        self._recruit: _LoadingWorker | None = None
        self._advances: deque[Future[EngineCoreOutputs]] = deque()
        self._widest_batch, self._epoch, self._closed = config.max_batch, 0, False

    def start(self, config: DecoderConfig, layout: PlacementPlan) -> None:
        """Loads what is missing, and begins afresh."""
        self._config, self.plan = config, layout
        self._widest_batch = max(self._widest_batch, config.max_batch)
        self.reserve(layout)
        if self._recruit:
            self.workers["draft"], self._recruit = self._recruit.host, None
        while True:
            try:
                return self._begin(list(layout))
            except WorkerDiedError as lost:
                self._dismiss(lost)

    def recover(self, lost: WorkerDiedError) -> None:
        """Begins afresh with a new host, and waits for no drafter. Raises if the host has been lost too often."""
        spare = (
            "draft" if find_method(self._config.method).has_drafter else None
        )  # a denoiser's reply depends on its own
        while True:
            if lost.worker_name == spare:
                self._replace_drafter(lost)
            else:
                self._dismiss(lost)
            try:
                return self._begin([name for name in self.plan if name != spare or name in self.workers])
            except WorkerDiedError as error:
                lost = error

    def call(self, method: str, *args: Any) -> Any:
        """Of the engine's host."""
        return self.workers["target"].call(method, *args).result()

    @property
    def slots(self) -> int:
        return self.model_info["target"].cache_tokens

    def submit(self, requests: list[Request]) -> None:
        self.call("submit", requests)

    def cancel(self, ids: list[int]) -> None:
        self.call("cancel", ids)

    def advance(self, seconds: float) -> EngineCoreOutputs:
        if self._recruit and self._recruit.loaded.done():
            self._enlist(self._recruit)
        # A stream reports every round. With a second call waiting, the engine does not idle while the first is read.
        while len(self._advances) < (2 if self.is_remote and not seconds else 1):
            self._advances.append(self.workers["target"].call("advance", seconds))
        report = self._advances.popleft().result()
        if report.lost and "draft" in self.workers:
            self._replace_drafter(report.lost)
        return report

    def inspect(self) -> None:
        """Raises `WorkerDiedError` if a host has gone."""
        for name in self.plan.keys() & self.workers.keys():
            self.workers[name].call("ping").result()

    def timeline(self) -> dict[str, list[TimelineEvent]]:
        return {name: self.workers[name].call("timeline").result() for name in self.plan if name in self.workers}

    def close(self) -> None:
        self._closed = True
        if not self.is_remote and "target" in self.workers:
            self.call("stop")  # the engine refers to its host, which would keep the weights until a collection
        if self._owns_placement:
            self.placement.close()
        if not self.is_remote:
            self.workers.clear()

    def reserve(self, layout: PlacementPlan) -> None:
        if {seat.device for seat in layout.values()} - self._reserved:
            needed = needed_devices(self._config, layout, self.placement.free_cpus)
            self.placement.reserve({name: device for name, device in needed.items() if name not in self._reserved})
            self._reserved |= needed.keys()

    def _begin(self, names: list[str]) -> None:
        self._advances.clear()
        self._epoch += 1
        if "target" in self.workers:
            self.call("stop")
        for name in names:
            if name not in self.workers:
                self.workers[name] = self._host(name)
        if self._budget:
            self._budget.settle(self.workers, self.placement, self._widest_batch)
            self.plan = self._budget.sized(self.plan)
        for name, host in self.workers.items():  # first, since another host may need the memory
            if name != "draft" or name in self.plan:
                host.call("keep_only", self.plan.get(name)).result()
        self._groups.form(self.plan, self.workers)
        loads = {name: self._load(name, self.workers[name]) for name in names}
        self.model_info = {name: load.result() for name, load in loads.items()}
        others = {name: (self._fenced(name), loaded) for name, loaded in self.model_info.items() if name != "target"}
        self.call("start", self._config, self.plan, others)

    def _load(self, name: str, host: Handle) -> Future[ModelInfo]:
        """A cache that was sized for a wider batch will do, which spares a reload."""
        return host.call("load", replace(self._config, max_batch=self._widest_batch), self.plan[name])

    def _fenced(self, name: str) -> FencedHandle:
        return FencedHandle(self.workers[name], self._epoch)

    def _host(self, name: str) -> Handle:
        seat, config = self.plan[name], self._config
        model = DraftSource.of(config).name if seat.role == "draft" else config.model
        part = f", layers {seat.layers[0]} to {seat.layers[-1]}" if seat.layers else ""
        log.info("Loading %s%s%s", model, part, f", rank {seat.rank}" if seat.num_ranks > 1 else "")
        arguments: tuple[Any, ...] = (self.overrides.loaders.get(seat.role), self.overrides.traced)
        if name == "target":
            arguments += (self._tokenizer, self.overrides.clock, self.overrides.max_step_s)
        kind = {"target": TargetWorker, "draft": DraftWorker}.get(
            name, StageWorker if seat.layers or seat.rank else DenoiserWorker
        )
        return self.placement.start_worker(name, _equipped, config.plugins, kind, *arguments, device=seat.device)

    def _dismiss(self, lost: WorkerDiedError) -> None:
        """Makes way for a replacement, or raises if there is to be none."""
        self._groups.take_down(lost, self.workers)
        if self._closed or lost.worker_name not in self.workers:
            raise OutriderError(str(lost))
        self.placement.stop_worker(self.workers.pop(lost.worker_name))
        now = time.monotonic()
        while self._losses and now - self._losses[0][1] > REPLACEMENT_WINDOW_S:
            self._losses.popleft()
        if sum(role == lost.worker_name for role, _ in self._losses) >= MAX_REPLACEMENTS:
            raise OutriderError(
                f"{lost} It was already replaced {MAX_REPLACEMENTS} times in {REPLACEMENT_WINDOW_S // 60} minutes."
            ) from lost
        self._losses.append((lost.worker_name, now))
        log.warning("%s Starting another.", lost)

    def _replace_drafter(self, lost: WorkerDiedError) -> None:
        """In the background, while the engine decodes plainly."""
        try:
            self._dismiss(lost)
        except OutriderError as error:
            log.warning("%s Decoding goes on without a drafter.", error)
            return
        recruit = self._recruit = _LoadingWorker(self._host("draft"), Outcome())
        loading = self._load("draft", recruit.host)

        def wait() -> None:
            try:
                recruit.loaded.set_result(loading.result())
            except Exception as error:
                recruit.loaded.set_exception(error)

        threading.Thread(target=wait, name="outrider-recruit", daemon=True).start()

    def _enlist(self, recruit: _LoadingWorker) -> None:
        self.workers["draft"], self._recruit = recruit.host, None
        try:
            self.model_info["draft"] = recruit.loaded.result()
            self.call("join", self._fenced("draft"))
        except Exception as error:  # whatever it is, plain decoding works
            if isinstance(error, WorkerDiedError) and error.worker_name != "draft":
                raise
            self._replace_drafter(WorkerDiedError("draft", f"A new drafter could not start ({first_line(error)})."))


def _equipped(plugins: Sequence[PluginFile], kind: Callable[..., object], *arguments: Any) -> object:
    """A host, in a process that knows the plug-ins' methods and heads."""
    install_plugins(plugins)
    return kind(*arguments)
