"""Fits a decoder's roles into the memory of their devices, and sizes the caches of those on GPUs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from outrider.actors.handle import Handle, LocalHandle
from outrider.actors.placement import LocalPlacement, Placement
from outrider.pipelines.heads.finding import Draft
from outrider.pipelines.heads.head import Head
from outrider.pipelines.layout import Layout, Seat, device_size
from outrider.pipelines.method import resolve
from outrider.pipelines.methods import quantspec
from outrider.platform import machine, memory
from outrider.platform.config import DecoderConfig
from outrider.platform.functions import names_function
from outrider.platform.loading import plan_model
from outrider.platform.memory import Demand
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.shard import Shard
from outrider.platform.models.source import ModelSource


class Survey(NamedTuple):
    memory: machine.Memory
    demand: Demand


class Surveyor:
    """Answers from beside the device, which the caller's machine may not have. It opens each model's files once."""

    def __init__(self) -> None:
        self._checkpoints: dict[ModelSource, Checkpoint] = {}
        self._heads: dict[tuple[ModelSource, Draft], Head | None] = {}

    def checkpoint(self, source: ModelSource) -> Checkpoint:
        if source not in self._checkpoints:
            self._checkpoints[source] = Checkpoint(source)
        return self._checkpoints[source]

    def head(self, config: DecoderConfig) -> Head | None:
        """What its method drafts with, if that is a head."""
        if (key := (config.model_source, draft := Draft.of(config))) not in self._heads:
            self._heads[key] = draft.head(self.checkpoint(config.model_source))
        return self._heads[key]

    def survey(self, config: DecoderConfig, host: str, seat: Seat) -> Survey:
        """This fetches the weights, and checks that their files are whole."""
        sources = {"target": config.model_source, "draft": Draft.of(config).source}
        source = sources.get(seat.role) or ModelSource(str(config.reward))
        head = self.head(config) if seat.role == "draft" else None
        checkpoint, shard = head.shape if head else self.checkpoint(source), Shard(0, seat.ranks)
        if host == "writer":  # whose text is kept, so it is quantised only on request
            config = replace(config, quantization={"draft": config.quantization.get("draft")})
        unsized = replace(config, device=seat.kind, cache_tokens=None)
        plan = plan_model(checkpoint, unsized, seat.role, language_model=seat.role != "reward", shard=shard)
        if head:
            like = memory.demand(checkpoint, config, plan, range(max(1, head.layers)))
            demand = replace(like, model=source.name, weights=head.weight_bytes)
        elif seat.role == "target" and (copy := _copy_type(config)):
            demand = memory.demand(checkpoint, config, plan)
            weights = demand.weights + memory.weight_bytes(checkpoint, replace(plan, quantization=copy))
            demand = replace(demand, model=f"{source}, with its {copy} copy", weights=weights)
        else:
            demand = (memory.with_remedies if seat.role == "target" else memory.demand)(
                checkpoint, config, plan, seat.layers
            )
        return Survey(machine.memory(plan.device), demand)


class Budget:
    """A device's memory is read once, before anything loads. So a restart or a replacement gets the same sizes."""

    def __init__(self, sparing: bool = False) -> None:
        self._sparing = sparing
        self._memories: dict[str, machine.Memory] = {}  # by owner
        self._surveys: dict[tuple[object, ...], Survey] = {}
        self._staying: dict[str, tuple[str, Demand]] = {}  # roles that keep their models when a method needs none
        self._tokens: dict[str, int] = {}

    def check_here(self, config: DecoderConfig, layout: Layout, surveyor: Surveyor) -> Layout:
        """Refuses roles that would not fit in this process. Returns them with their caches' sizes."""
        hosts = dict.fromkeys(layout, LocalHandle(surveyor))
        return _sized(layout, self._plan(config, layout, self._survey(config, layout, hosts, LocalPlacement())))

    def expect(self, config: DecoderConfig, layout: Layout) -> None:
        """The whole decoder's, of which a fleet has only a part."""
        self._config, self._layout = config, layout

    def settle(self, hosts: Mapping[str, Handle], placement: Placement, max_batch: int) -> None:
        """Refuses what is expected, if it does not fit."""
        config = replace(self._config, max_batch=max_batch)
        surveys = self._survey(config, self._layout, hosts, placement)
        self._tokens = self._plan(config, self._layout, surveys)
        for name, tokens in self._tokens.items():
            if self._layout[name].role != "target":
                held = replace(surveys[name].demand, least=tokens)
                self._staying[name] = surveys[name].memory.owner, held

    def sized(self, layout: Layout) -> Layout:
        return _sized(layout, self._tokens)

    def vacate(self) -> None:
        """For when every host has gone, and the devices' names may come to mean others."""
        self._surveys.clear()
        self._staying.clear()

    def _survey(
        self, config: DecoderConfig, layout: Layout, hosts: Mapping[str, Handle], placement: Placement
    ) -> dict[str, Survey]:
        """A seat with no host yet is surveyed by another on its GPU, or else by a visitor."""
        on_device = {seat.device: hosts[name] for name, seat in layout.items() if name in hosts}
        holding = {"target": _copy_type(config), "draft": Draft.of(config)}  # what the method changes of each role
        keys = {
            name: (name, seat.layers, seat.device, config.max_batch, holding.get(seat.role))
            for name, seat in layout.items()
            if (name in hosts or seat.kind == "cuda")
            and not (seat.role == "reward" and names_function(str(config.reward)))
        }
        missing = {name: layout[name] for name, key in keys.items() if key not in self._surveys}
        bare = {seat.device for seat in missing.values()} - on_device.keys()
        visitors = {device: placement.host("surveyor", Surveyor, device=device) for device in bare}
        try:
            calls = {
                name: (hosts.get(name) or (on_device | visitors)[seat.device]).call("survey", config, name, seat)
                for name, seat in missing.items()
            }
            for name, call in calls.items():
                survey = self._surveys[keys[name]] = call.result()
                self._memories.setdefault(survey.memory.owner, survey.memory)
        finally:
            for visitor in visitors.values():
                placement.dismiss(visitor)
        return {name: self._surveys[key] for name, key in keys.items()}

    def _plan(self, config: DecoderConfig, layout: Layout, surveys: dict[str, Survey]) -> dict[str, int]:
        pools, tokens = defaultdict[str, dict[str, Demand]](dict), dict[str, int]()
        for name, survey in surveys.items():
            pools[survey.memory.owner][name] = survey.demand
        for owner, demands in pools.items():
            seats, (_, free, total) = [layout[name] for name in demands], self._memories[owner]
            if on_gpu := seats[0].kind == "cuda":
                free = min(free, int(total * sum(device_size(config, device) for device in {s.device for s in seats})))
            idle = {name: held for name, (home, held) in self._staying.items() if home == owner and name not in layout}
            if error := memory.refusal(demands | idle, free, seats[0].kind):
                raise error
            tokens |= memory.share_out(demands | idle, free, self._sparing) if on_gpu else {}
        target = [name for name in tokens.keys() & layout.keys() if layout[name].role == "target"]
        shared = dict.fromkeys(target, min((tokens[name] for name in target), default=0))  # they have one slot table
        return {name: count for name, count in tokens.items() if name in layout} | shared


def _copy_type(config: DecoderConfig) -> str | None:
    """Of the second copy of its weights that the target's host loads, if the method drafts with one."""
    options = resolve(config)[1]
    return options.weights if isinstance(options, quantspec.Options) else None


def _sized(layout: Layout, tokens: Mapping[str, int]) -> Layout:
    return {name: replace(seat, cache_tokens=tokens.get(name)) for name, seat in layout.items()}
