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

from outrider.actors.handle import Future, Handle, RoleLost
from outrider.actors.placement import Patience, Placement, open_placement
from outrider.pipelines.budget import Budget
from outrider.pipelines.heads.finding import Draft
from outrider.pipelines.layout import Layout, needed_devices
from outrider.pipelines.loaded import Loaded
from outrider.pipelines.method import find_method, install
from outrider.pipelines.ranks.groups import Groups
from outrider.pipelines.roles import DenoiserHost, DraftHost, Fenced, Loader, StageHost
from outrider.pipelines.sequence import Request
from outrider.pipelines.target_host import Report, TargetHost
from outrider.pipelines.timeline import Event
from outrider.platform.clock import Clock
from outrider.platform.config import DecoderConfig
from outrider.platform.errors import OutriderError, first_line
from outrider.platform.plugins import Plugin
from outrider.platform.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MAX_REPLACEMENTS, REPLACEMENT_WINDOW_S = 3, 600  # for each host. One that keeps dying has a cause that will not pass


@dataclass(frozen=True)
class Rigging:
    """What a server, measurements and tests may change about a fleet."""

    loaders: Mapping[str, Loader] = field(default_factory=dict)  # by role
    traced: bool = False
    placement: Callable[[], Placement] | None = None
    clock: Clock = field(default_factory=Clock)
    sparing: bool = False  # of a GPU's memory, which another engine will use too
    max_step_s: float | None = None  # the time that prefill should keep a step under, while other sequences run


class _Recruit(NamedTuple):
    """A drafter that is still loading."""

    host: Handle
    loaded: Outcome[Loaded]


class Fleet:
    """One thread at a time may use it. If it is remote, `close` may come from any, and ends that thread's waits."""

    def __init__(
        self,
        config: DecoderConfig,
        tokenizer: Tokenizer,
        rigging: Rigging,
        beside: "Fleet | None" = None,
        budget: Budget | None = None,
    ) -> None:
        """With `beside`, it uses that fleet's devices, and its actors last until that one is closed."""
        frozen_s = config.actor_timeout_s / (2 if config.tensor_parallel > 1 else 1)  # one rank holds up many devices
        patience = Patience(frozen_s, config.autoscale_timeout_s)
        make = rigging.placement or partial(open_placement, config.placement, patience)
        self.placement: Placement = beside.placement if beside else make()
        self._owns_placement = beside is None
        self._budget, self._groups = budget, Groups(self.placement)
        self._config, self.rigging, self.layout = config, rigging, Layout()
        self.is_remote = config.placement == "ray" and not rigging.placement
        self._tokenizer = None if self.is_remote else tokenizer
        self.hosts: dict[str, Handle] = {}
        self.loaded: dict[str, Loaded] = {}  # by host, in the present layout
        self._reserved: set[str] = beside._reserved if beside else set()
        self._losses: deque[tuple[str, float]] = deque()
        self._recruit: _Recruit | None = None
        self._advances: deque[Future[Report]] = deque()
        self._widest_batch, self._epoch, self._closed = config.max_batch, 0, False

    def start(self, config: DecoderConfig, layout: Layout) -> None:
        """Loads what is missing, and begins afresh."""
        self._config, self.layout = config, layout
        self._widest_batch = max(self._widest_batch, config.max_batch)
        self.reserve(layout)
        if self._recruit:
            self.hosts["draft"], self._recruit = self._recruit.host, None
        while True:
            try:
                return self._begin(list(layout))
            except RoleLost as lost:
                self._dismiss(lost)

    def recover(self, lost: RoleLost) -> None:
        """Begins afresh with a new host, and waits for no drafter. Raises if the host has been lost too often."""
        spare = "draft" if find_method(self._config.method).drafter else None  # a denoiser's reply depends on its own
        while True:
            if lost.role == spare:
                self._replace_drafter(lost)
            else:
                self._dismiss(lost)
            try:
                return self._begin([name for name in self.layout if name != spare or name in self.hosts])
            except RoleLost as error:
                lost = error

    def call(self, method: str, *args: Any) -> Any:
        """Of the engine's host."""
        return self.hosts["target"].call(method, *args).result()

    @property
    def slots(self) -> int:
        return self.loaded["target"].cache_tokens

    def submit(self, requests: list[Request]) -> None:
        self.call("submit", requests)

    def cancel(self, ids: list[int]) -> None:
        self.call("cancel", ids)

    def advance(self, seconds: float) -> Report:
        if self._recruit and self._recruit.loaded.done():
            self._enlist(self._recruit)
        # A stream reports every round. With a second call waiting, the engine does not idle while the first is read.
        while len(self._advances) < (2 if self.is_remote and not seconds else 1):
            self._advances.append(self.hosts["target"].call("advance", seconds))
        report = self._advances.popleft().result()
        if report.lost and "draft" in self.hosts:
            self._replace_drafter(report.lost)
        return report

    def inspect(self) -> None:
        """Raises `RoleLost` if a host has gone."""
        for name in self.layout.keys() & self.hosts.keys():
            self.hosts[name].call("ping").result()

    def timeline(self) -> dict[str, list[Event]]:
        return {name: self.hosts[name].call("timeline").result() for name in self.layout if name in self.hosts}

    def close(self) -> None:
        self._closed = True
        if not self.is_remote and "target" in self.hosts:
            self.call("stop")  # the engine refers to its host, which would keep the weights until a collection
        if self._owns_placement:
            self.placement.close()
        if not self.is_remote:
            self.hosts.clear()

    def reserve(self, layout: Layout) -> None:
        if {seat.device for seat in layout.values()} - self._reserved:
            needed = needed_devices(self._config, layout, self.placement.free_cores)
            self.placement.reserve({name: device for name, device in needed.items() if name not in self._reserved})
            self._reserved |= needed.keys()

    def _begin(self, names: list[str]) -> None:
        self._advances.clear()
        self._epoch += 1
        if "target" in self.hosts:
            self.call("stop")
        for name in names:
            if name not in self.hosts:
                self.hosts[name] = self._host(name)
        if self._budget:
            self._budget.settle(self.hosts, self.placement, self._widest_batch)
            self.layout = self._budget.sized(self.layout)
        for name, host in self.hosts.items():  # first, since another host may need the memory
            if name != "draft" or name in self.layout:
                host.call("keep_only", self.layout.get(name)).result()
        self._groups.form(self.layout, self.hosts)
        loads = {name: self._load(name, self.hosts[name]) for name in names}
        self.loaded = {name: load.result() for name, load in loads.items()}
        others = {name: (self._fenced(name), loaded) for name, loaded in self.loaded.items() if name != "target"}
        self.call("start", self._config, self.layout, others)

    def _load(self, name: str, host: Handle) -> Future[Loaded]:
        """A cache that was sized for a wider batch will do, which spares a reload."""
        return host.call("load", replace(self._config, max_batch=self._widest_batch), self.layout[name])

    def _fenced(self, name: str) -> Fenced:
        return Fenced(self.hosts[name], self._epoch)

    def _host(self, name: str) -> Handle:
        seat, config = self.layout[name], self._config
        model = Draft.of(config).name if seat.role == "draft" else config.model
        part = f", layers {seat.layers[0]} to {seat.layers[-1]}" if seat.layers else ""
        log.info("Loading %s%s%s", model, part, f", rank {seat.rank}" if seat.ranks > 1 else "")
        arguments: tuple[Any, ...] = (self.rigging.loaders.get(seat.role), self.rigging.traced)
        if name == "target":
            arguments += (self._tokenizer, self.rigging.clock, self.rigging.max_step_s)
        kind = {"target": TargetHost, "draft": DraftHost}.get(
            name, StageHost if seat.layers or seat.rank else DenoiserHost
        )
        return self.placement.host(name, _equipped, config.plugins, kind, *arguments, device=seat.device)

    def _dismiss(self, lost: RoleLost) -> None:
        """Makes way for a replacement, or raises if there is to be none."""
        self._groups.take_down(lost, self.hosts)
        if self._closed or lost.role not in self.hosts:
            raise OutriderError(str(lost))
        self.placement.dismiss(self.hosts.pop(lost.role))
        now = time.monotonic()
        while self._losses and now - self._losses[0][1] > REPLACEMENT_WINDOW_S:
            self._losses.popleft()
        if sum(role == lost.role for role, _ in self._losses) >= MAX_REPLACEMENTS:
            raise OutriderError(
                f"{lost} It was already replaced {MAX_REPLACEMENTS} times in {REPLACEMENT_WINDOW_S // 60} minutes."
            ) from lost
        self._losses.append((lost.role, now))
        log.warning("%s Starting another.", lost)

    def _replace_drafter(self, lost: RoleLost) -> None:
        """In the background, while the engine decodes plainly."""
        try:
            self._dismiss(lost)
        except OutriderError as error:
            log.warning("%s Decoding goes on without a drafter.", error)
            return
        recruit = self._recruit = _Recruit(self._host("draft"), Outcome())
        loading = self._load("draft", recruit.host)

        def wait() -> None:
            try:
                recruit.loaded.set_result(loading.result())
            except Exception as error:
                recruit.loaded.set_exception(error)

        threading.Thread(target=wait, name="outrider-recruit", daemon=True).start()

    def _enlist(self, recruit: _Recruit) -> None:
        self.hosts["draft"], self._recruit = recruit.host, None
        try:
            self.loaded["draft"] = recruit.loaded.result()
            self.call("join", self._fenced("draft"))
        except Exception as error:  # whatever it is, plain decoding works
            if isinstance(error, RoleLost) and error.role != "draft":
                raise
            self._replace_drafter(RoleLost("draft", f"A new drafter could not start ({first_line(error)})."))


def _equipped(plugins: Sequence[Plugin], kind: Callable[..., object], *arguments: Any) -> object:
    """A host, in a process that knows the plug-ins' methods and heads."""
    install(plugins)
    return kind(*arguments)
