"""Which hosts a method needs, what each holds, and which of the decoder's devices it sits on."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from outrider.actors.placement import DeviceSpec
from outrider.pipelines.registry.requirements import Requirements
from outrider.pipelines.workers.pipeline_parallel import even_split, layer_ranges
from outrider.pipelines.workers.spec import PlacementPlan, WorkerSpec
from outrider.platform.backends.loader import resolve_device
from outrider.platform.config import DecoderConfig, Hardware, RoleName
from outrider.platform.core.errors import InputError
from outrider.platform.models.draft.head import DraftHead
from outrider.platform.models.draft.spd import SpdHead

_DEFAULT_STAGES = 4
_CORE_SHARES = (0.5, 0.25)  # so that a small machine can try a layout that is meant for a large one


def plan_engine_workers(
    config: DecoderConfig, required: Requirements, split: Sequence[int], with_draft: bool
) -> PlacementPlan:
    parts: dict[str, range | None] = {f"stage {n}": layers for n, layers in enumerate(layer_ranges(split)[:-1], 1)}
    parts["target"] = layer_ranges(split)[-1] if parts else None
    replicas = min(config.devices, required.max_replicas or config.devices) if isinstance(config.devices, int) else 1
    replicas = replicas if config.tensor_parallel == 1 else 1
    if replicas > 1 and len(split) > 1:
        raise InputError(f"{config.method} puts the whole model on each device, so it cannot be in stages as well.")
    parts = dict.fromkeys(f"denoiser {n}" for n in range(1, replicas)) | parts
    if with_draft:
        parts["draft"] = None
    devices = {host: _device_name(config, host, index) for index, host in enumerate(parts, 1)}
    together = Counter(devices.values()) if required.concurrent and config.placement == "ray" else Counter()
    held = Counter(devices[host] for host, layers in parts.items() for _ in layers or ())
    layout = {
        host: WorkerSpec(
            _role(host),
            parts[host],
            device,
            _kind(config, device),
            together[device] or 1,
            layer_fraction=held[device] / sum(split) if parts[host] else 1,
        )
        for host, device in devices.items()
    }
    return layout if config.tensor_parallel == 1 else _with_ranks(config, layout, required.concurrent)


def leader_of(host: str) -> str:
    """The first rank of its group, which has the group's name."""
    return host.partition(" rank ")[0]


def plan_worker(config: DecoderConfig, host: str, place: int = 0) -> WorkerSpec:
    """For a whole model that works beside the engine: the writer of a search's drafts, or its `place`-th scorer."""
    device = _device_name(config, host, place)
    return WorkerSpec(_role(host), None, device, _kind(config, device), concurrent_workers=1, layer_fraction=1)


def split_target(config: DecoderConfig, required: Requirements, layers: int, head: DraftHead | None) -> list[int]:
    """The number of layers in each stage."""
    if not required.pipeline_stages:
        return even_split(layers, config.pipeline_parallel)
    configured = config.pipeline_parallel if config.pipeline_parallel > 1 else None
    asked = configured if required.pipeline_stages == "auto" else required.pipeline_stages
    if isinstance(head, SpdHead):
        module = head.file
        if asked not in (None, module.stage_layers, len(module.stage_layers)):
            raise InputError(
                f"{module.name} was trained for {len(module.stage_layers)} stages of {module.stage_layers} layers, "
                f"not {asked}. Leave the stages unset, or train a module for them."
            )
        return module.stage_layers
    if isinstance(asked, list):
        if sum(asked) != layers:
            raise InputError(f"stage_layers adds up to {sum(asked)}, but the target has {layers} layers.")
        return asked
    spare = (
        (config.devices - bool(config.draft or required.draft.in_target)) // config.tensor_parallel
        if isinstance(config.devices, int)
        else 0
    )
    return even_split(layers, asked or min(layers, max(2, spare) if config.devices != 1 and spare else _DEFAULT_STAGES))


def needed_devices(
    config: DecoderConfig, layout: PlacementPlan, free_cores: Callable[[], list[float]]
) -> dict[str, DeviceSpec]:
    """A number of devices is reserved whole, whatever the layout, so that every method gets the same ones."""
    if isinstance(config.devices, dict):
        return {seat.device: _device(seat.device_type, device_size(config, seat.device)) for seat in layout.values()}
    kind = layout["target"].device_type
    if kind == "cuda":
        device = DeviceSpec(gpus=1)
    else:
        alone = config.devices == 1
        device = DeviceSpec() if alone else _device(kind, config.threads or _cores_each(config.devices, free_cores()))
    return {f"device {index}": device for index in range(config.devices)}


def device_count(layout: PlacementPlan) -> int:
    return len({seat.device for seat in layout.values()})


def _with_ranks(config: DecoderConfig, layout: PlacementPlan, overlaps: bool) -> PlacementPlan:
    ranks, layout = config.tensor_parallel, dict(layout)
    for place, (host, seat) in enumerate(list(layout.items()), 1):
        if seat.role == "target":
            devices = [_device_name(config, host, place, rank) for rank in range(ranks)]
            if seat.device_type == "cuda" and (len(set(devices)) < ranks or device_size(config, seat.device) < 1):
                raise InputError(
                    f"tensor_parallel: {ranks} needs a whole GPU for each rank. Set devices to {ranks} or more."
                )
            for rank, device in enumerate(devices):
                layout[f"{host} rank {rank}" if rank else host] = replace(
                    seat, device=device, rank=rank, num_ranks=ranks
                )
    at_once = {host: (seat.device, None if overlaps else leader_of(host)) for host, seat in layout.items()}
    sharers = Counter(at_once.values())
    return {host: replace(seat, concurrent_workers=sharers[at_once[host]]) for host, seat in layout.items()}


def _role(host: str) -> RoleName:
    return "draft" if host in ("draft", "writer") else "reward" if host.startswith("reward") else "target"


def _device_name(config: DecoderConfig, host: str, place: int, rank: int = 0) -> str:
    """A host keeps its device whatever the method, so that its actor can stay."""
    host = "draft" if host == "writer" else host
    if isinstance(config.devices, dict):
        return (host if _role(host) in config.devices else "target") + (f" rank {rank}" if rank else "")
    ranks = config.tensor_parallel
    index = {"target": 0, "draft": -1}.get(host, place + ranks - 1 if _role(host) == "reward" else place * ranks)
    return f"device {(index + rank) % config.devices}"


def _share(config: DecoderConfig, device: str) -> float | dict[Literal["gpus", "cpus"], float]:
    return config.devices.get(_role(device), 1) if isinstance(config.devices, dict) else 1


def _kind(config: DecoderConfig, device: str) -> Hardware:
    share = _share(config, device)
    return ("cuda" if "gpus" in share else "cpu") if isinstance(share, dict) else resolve_device(config)


def device_size(config: DecoderConfig, device: str) -> float:
    """In GPUs or cores, where `devices` gives each role its own."""
    share = _share(config, device)
    return sum(share.values()) if isinstance(share, dict) else share


def _device(kind: str, amount: float) -> DeviceSpec:
    if kind == "cuda" and amount > 1:
        raise InputError(
            f"A model runs on one GPU, not {amount:g}. To spread it, set tensor_parallel or pipeline_parallel."
        )
    return DeviceSpec(gpus=amount) if kind == "cuda" else DeviceSpec(cpus=amount, threads=max(1, int(amount)))


def _cores_each(devices: int, free: list[float]) -> float:
    """The most that so many devices can have. If even the least is too much, one: it is then refused, or waited for."""
    sizes = (*range(int(max(free, default=0)), 0, -1), *_CORE_SHARES)
    return next((size for size in sizes if sum(cores // size for cores in free) >= devices), 1)
