"""What a role's model turned out to be, where it runs."""

from dataclasses import dataclass, replace

from outrider.platform.config import DecoderConfig, Hardware, RoleName


@dataclass(frozen=True)
class WorkerSpec:
    role: RoleName
    layers: range | None  # of a stage
    device: str  # its name
    device_type: Hardware
    concurrent_workers: int  # hosts that compute on the device at the same time
    layer_fraction: float  # of its model's layers that are on the device, whose caches share the memory
    rank: int = 0
    num_ranks: int = 1  # that share each of its layers
    cache_tokens: int | None = None  # once a budget has sized it

    def worker_config(self, config: DecoderConfig) -> DecoderConfig:
        """As its host is to read it."""
        return replace(config, device=self.device_type, cache_tokens=self.cache_tokens or config.cache_tokens)


# By host. Stages or replicas come first and in order, and then "target". Further ranks are last.
PlacementPlan = dict[str, WorkerSpec]


@dataclass(frozen=True)
class ModelInfo:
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
    flops_per_token: float = 0.0  # estimated, for the whole of a target or a draft model
    ranks: int = 1

    @property
    def is_bitwise(self) -> bool:
        """Whether a row's logits are the same bits in any pass, so that no difference can be put down to rounding."""
        return self.backend == "c" and self.ranks == 1
