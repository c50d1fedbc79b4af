"""Fits a decoder's roles into the memory of their devices, and sizes the caches of those on GPUs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from outrider.actors.handle import Handle, LocalHandle
from outrider.actors.placement import LocalPlacement, Placement
from outrider.pipelines.registry.method import requirements_of
from outrider.pipelines.speculative.head_detection import DraftSource
from outrider.pipelines.workers.placement import device_size
from outrider.pipelines.workers.spec import PlacementPlan, WorkerSpec
from outrider.platform.backends.loader import plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.source import ModelSource
from outrider.platform.config import DecoderConfig
from outrider.platform.models.draft.head import DraftHead
from outrider.platform.models.sharding import Shard
from outrider.platform.profiling import machine, memory
from outrider.platform.profiling.memory import MemoryRequirement
from outrider.platform.scoring.user_functions import is_function_name


class MemoryEstimate(NamedTuple):
    memory: machine.DeviceMemory
    requirement: MemoryRequirement


class MemoryEstimator:
    """Answers from beside the device, which the caller's machine may not have. It opens each model's files once."""

    def __init__(self) -> None:
        self._checkpoints: dict[ModelSource, Checkpoint] = {}
        self._heads: dict[tuple[ModelSource, DraftSource], DraftHead | None] = {}

    def checkpoint(self, source: ModelSource) -> Checkpoint:
        if source not in self._checkpoints:
            self._checkpoints[source] = Checkpoint(source)
        return self._checkpoints[source]

    def head(self, config: DecoderConfig) -> DraftHead | None:
        """What its method drafts with, if that is a head."""
        if (key := (config.model_source, draft := DraftSource.of(config))) not in self._heads:
            self._heads[key] = draft.head(self.checkpoint(config.model_source))
        return self._heads[key]

    def survey(self, config: DecoderConfig, host: str, seat: WorkerSpec) -> MemoryEstimate:
        """This fetches the weights, and checks that their files are whole."""
        sources = {"target": config.model_source, "draft": DraftSource.of(config).source}
        source = sources.get(seat.role) or ModelSource(str(config.reward))
        head = self.head(config) if seat.role == "draft" else None
        checkpoint, shard = head.checkpoint if head else self.checkpoint(source), Shard(0, seat.num_ranks)
        if host == "writer":  # whose text is kept, so it is quantised only on request
            config = replace(config, quantization={"draft": config.quantization.get("draft")})
        unsized = replace(config, device=seat.device_type, cache_tokens=None)
        plan = plan_model(checkpoint, unsized, seat.role, language_model=seat.role != "reward", shard=shard)
        if head:
            like = memory.memory_requirement(checkpoint, config, plan, range(max(1, head.num_layers)))
            demand = replace(like, model=source.name, weights=head.weight_bytes)
        elif seat.role == "target" and (copy := requirements_of(config).weight_copy):
            demand = memory.memory_requirement(checkpoint, config, plan)
            weights = demand.weights + memory.weight_bytes(checkpoint, replace(plan, quantization=copy))
            demand = replace(demand, model=f"{source}, with its {copy} copy", weights=weights)
        else:
            demand = (memory.requirement_with_alternatives if seat.role == "target" else memory.memory_requirement)(
                checkpoint, config, plan, seat.layers
            )
        return MemoryEstimate(machine.memory(plan.device), demand)


class MemoryPlanner:
    """A device's memory is read once, before anything loads. So a restart or a replacement gets the same sizes."""

    def __init__(self, sparing: bool = False) -> None:
        self._sparing = sparing
        self._memories: dict[str, machine.DeviceMemory] = {}  # by owner
        self._surveys: dict[tuple[object, ...], MemoryEstimate] = {}
        self._staying: dict[
            str, tuple[str, MemoryRequirement]
        ] = {}  # roles that keep their models when a method needs none
        self._tokens: dict[str, int] = {}

    def check_here(self, config: DecoderConfig, layout: PlacementPlan, surveyor: MemoryEstimator) -> PlacementPlan:
        """Refuses roles that would not fit in this process. Returns them with their caches' sizes."""
        hosts = dict.fromkeys(layout, LocalHandle(surveyor))
        return _sized(layout, self._plan(config, layout, self._survey(config, layout, hosts, LocalPlacement())))

    def expect(self, config: DecoderConfig, layout: PlacementPlan) -> None:
        """The whole decoder's, of which a fleet has only a part."""
        self._config, self._layout = config, layout

    def settle(self, hosts: Mapping[str, Handle], placement: Placement, max_batch: int) -> None:
        """Refuses what is expected, if it does not fit."""
        config = replace(self._config, max_batch=max_batch)
        surveys = self._survey(config, self._layout, hosts, placement)
        self._tokens = self._plan(config, self._layout, surveys)
        for name, tokens in self._tokens.items():
            if self._layout[name].role != "target":
                held = replace(surveys[name].requirement, least=tokens)
                self._staying[name] = surveys[name].memory.owner, held

    def sized(self, layout: PlacementPlan) -> PlacementPlan:
        return _sized(layout, self._tokens)

    def vacate(self) -> None:
        """For when every host has gone, and the devices' names may come to mean others."""
        self._surveys.clear()
        self._staying.clear()

    def _survey(
        self, config: DecoderConfig, layout: PlacementPlan, hosts: Mapping[str, Handle], placement: Placement
    ) -> dict[str, MemoryEstimate]:
        """A seat with no host yet is surveyed by another on its GPU, or else by a visitor."""
        on_device = {seat.device: hosts[name] for name, seat in layout.items() if name in hosts}
        holding = {
            "target": requirements_of(config).weight_copy,
            "draft": DraftSource.of(config),
        }  # what the method changes of each role
        keys = {
            name: (name, seat.layers, seat.device, config.max_batch, holding.get(seat.role))
            for name, seat in layout.items()
            if (name in hosts or seat.device_type == "cuda")
            and not (seat.role == "reward" and is_function_name(str(config.reward)))
        }
        missing = {name: layout[name] for name, key in keys.items() if key not in self._surveys}
        bare = {seat.device for seat in missing.values()} - on_device.keys()
        visitors = {device: placement.start_worker("surveyor", MemoryEstimator, device=device) for device in bare}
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
                placement.stop_worker(visitor)
        return {name: self._surveys[key] for name, key in keys.items()}

    def _plan(self, config: DecoderConfig, layout: PlacementPlan, surveys: dict[str, MemoryEstimate]) -> dict[str, int]:
        pools, tokens = defaultdict[str, dict[str, MemoryRequirement]](dict), dict[str, int]()
        for name, survey in surveys.items():
            pools[survey.memory.owner][name] = survey.requirement
        for owner, demands in pools.items():
            seats, (_, free, total) = [layout[name] for name in demands], self._memories[owner]
            if on_gpu := seats[0].device_type == "cuda":
                free = min(free, int(total * sum(device_size(config, device) for device in {s.device for s in seats})))
            idle = {name: held for name, (home, held) in self._staying.items() if home == owner and name not in layout}
            if error := memory.out_of_memory_error(demands | idle, free, seats[0].device_type):
                raise error
            tokens |= memory.size_caches(demands | idle, free, self._sparing) if on_gpu else {}
        target = [name for name in tokens.keys() & layout.keys() if layout[name].role == "target"]
        shared = dict.fromkeys(target, min((tokens[name] for name in target), default=0))  # they have one slot table
        return {name: count for name, count in tokens.items() if name in layout} | shared


def _sized(layout: PlacementPlan, tokens: Mapping[str, int]) -> PlacementPlan:
    return {name: replace(seat, cache_tokens=tokens.get(name)) for name, seat in layout.items()}
