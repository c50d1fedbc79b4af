"""What each role takes of a device's memory, and how roles that share a device divide the rest among their caches."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from outrider.platform.backends.loader import ModelPlan, float32_slot_bytes, max_useful_slots, weight_format
from outrider.platform.checkpoints import fp8
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.capabilities import Capability
from outrider.platform.core.errors import InputError
from outrider.platform.models.builder import buffer_widths, lm_head_name
from outrider.platform.models.ops import Buffer
from outrider.platform.models.registry import TIED_WEIGHTS
from outrider.platform.models.sharding import Shard, tensor_parallel_sizes

_WEIGHT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 17 / 16, "int4": 9 / 16}
_LAYER = re.compile(r"\.(\d+)\.")
_LEAST_TOKENS = 1024  # a smaller cache is of no use, unless it is asked for
_OVERHEAD = 600 << 20  # a process's CUDA context, its libraries' workspaces and its graphs
_ROWS, _DRAWN_ROWS = 16, 4  # that each request of a full batch is taken to add to a pass
_CACHES_SHARE = 0.9  # of what is left. The rest is for wider passes than that, and for the allocator's gaps
_SPARING_SHARE = 0.25  # when another engine is to load the model as well


@dataclass(frozen=True)
class MemoryRequirement:
    model: str
    weights: int
    slot: int  # bytes for each token of the cache
    working: int  # for activations and graphs
    least: int  # tokens
    most: int
    # Settings that would shrink it, each with the least bytes that it would then take. Each kind has the mildest first.
    remedies: tuple[tuple[tuple[str, int], ...], ...] = ()

    def tokens(self, level: int) -> int:
        return min(max(level, self.least), self.most)

    def bytes(self, level: int = 0) -> int:
        return self.weights + self.working + self.slot * self.tokens(level)


def memory_requirement(
    checkpoint: Checkpoint, config: DecoderConfig, plan: ModelPlan, layers: range | None = None
) -> MemoryRequirement:
    """This reads the files' headers. Off a GPU only the weights count, since a slot costs nothing until it is used."""
    weights = weight_bytes(checkpoint, plan, layers)
    if plan.device != "cuda":
        return MemoryRequirement(checkpoint.name, weights, 0, 0, plan.num_kv_slots, plan.num_kv_slots)
    most = config.cache_tokens or max_useful_slots(checkpoint, config)
    least = config.cache_tokens or min(most, _LEAST_TOKENS)
    slot, working = kv_bytes_per_token(checkpoint, plan, layers), _working_bytes(checkpoint, config, plan)
    return MemoryRequirement(checkpoint.name, weights, slot, working, least, most)


def requirement_with_alternatives(
    checkpoint: Checkpoint, config: DecoderConfig, plan: ModelPlan, layers: range | None
) -> MemoryRequirement:
    """A target's demand."""

    def taking(setting: str, plan: ModelPlan, layers: range | None) -> tuple[str, int]:
        return setting, memory_requirement(checkpoint, config, plan, layers).bytes()

    def staged(stages: int) -> tuple[str, int]:
        depth, setting = checkpoint.num_layers, f"pipeline_parallel: {stages}"
        ends = range(-(-depth // stages)), range(depth - depth // stages, depth)  # one has the table, one the head
        return max(taking(setting, plan, end) for end in ends)

    sizes = tensor_parallel_sizes(checkpoint.config) if plan.supports(Capability.TENSOR_PARALLEL) else []
    wider = [count for count in sizes if count > plan.shard.world_size]
    kinds = (
        (taking(f"tensor_parallel: {count}", replace(plan, shard=Shard(0, count)), layers) for count in wider),
        (staged(stages) for stages in range(config.pipeline_parallel + 1, min(checkpoint.num_layers, 16) + 1)),
        (
            taking(f"quantization: {{target: {kind}}}", replace(plan, quantization=kind), layers)
            for kind in (("int8", "int4") if plan.supports(Capability.PACKED_WEIGHTS) else ())
        ),
    )
    return replace(memory_requirement(checkpoint, config, plan, layers), remedies=tuple(map(tuple, kinds)))


def size_caches(demands: Mapping[str, MemoryRequirement], free: int, sparing: bool = False) -> dict[str, int]:
    """The tokens of each role's cache: as many as the others', within its own limits."""
    spare = free - sum(own.weights + own.working for own in demands.values())
    room = free - spare * (1 - (_SPARING_SHARE if sparing else _CACHES_SHARE))
    levels = range(max(own.most for own in demands.values()) + 1)
    level = bisect_right(levels, room, key=partial(_total, demands.values())) - 1
    return {role: own.tokens(level) for role, own in demands.items()}


def out_of_memory_error(demands: Mapping[str, MemoryRequirement], free: int, device: str) -> InputError | None:
    """If they do not fit together, even with the least caches."""
    if (needed := _total(demands.values(), 0)) <= free:
        return None
    weights = sum(own.weights for own in demands.values())
    roles = ", ".join(f"{_gb(own.weights)} for the {role} ({own.model})" for role, own in demands.items())
    rest = f" With the least cache and room to compute, that is {_gb(needed)}." if needed > weights else ""
    fixes = list(_fixes(demands, free))
    return InputError(
        f"The weights need {roles}.{rest} The {device} device has {_gb(free)} free. "
        + (f"It would fit with {', or with '.join(fixes)}." if fixes else "Choose a smaller model, or a larger device.")
    )


def weight_bytes(checkpoint: Checkpoint, plan: ModelPlan, layers: range | None = None) -> int:
    """Of the stage and the shard that the plan loads."""
    layers, native = layers or range(checkpoint.num_layers), plan.backend != "transformers"
    packed = plan.quantization if plan.backend == "triton" else None  # torch only rounds them
    held, wide, total = _WEIGHT_BYTES[packed or weight_format(checkpoint, plan)], _float_bytes(checkpoint, plan), 0.0
    for key, (_, shape, stored) in checkpoint.tensors.items():
        layer = _LAYER.search(key)
        if (layer and int(layer[1]) < checkpoint.num_layers and int(layer[1]) not in layers) or (
            native and key in TIED_WEIGHTS
        ):
            continue
        kept = stored == fp8.FP8_DTYPE_NAME and plan.backend == "triton" and not plan.quantization
        total += (
            math.prod(shape) * _share(checkpoint, plan.shard, key) * (1 + 4 / fp8.MAX_SCALE_GROUP if kept else held)
        )
    if native and checkpoint.tensors:
        table = checkpoint.vocab_size * checkpoint.config.hidden_size
        has_head = layers.stop == checkpoint.num_layers and lm_head_name(checkpoint) in checkpoint.tensors
        total += table * held / plan.shard.world_size if has_head else 0
        total += table * wide if layers.start == 0 and plan.device != "cpu" else 0  # a CPU reads it from the file
    return int(total)


def kv_bytes_per_token(checkpoint: Checkpoint, plan: ModelPlan, layers: range | None = None) -> int:
    """What one token costs, in the type that the cache really has."""
    whole = float32_slot_bytes(checkpoint) // 4 * (4 if plan.backend == "c" else _float_bytes(checkpoint, plan))
    return round(
        whole * _share(checkpoint, plan.shard, "k_proj") * (len(layers) / checkpoint.num_layers if layers else 1)
    )


def _float_bytes(checkpoint: Checkpoint, plan: ModelPlan) -> int:
    return int(_WEIGHT_BYTES[weight_format(checkpoint, replace(plan, quantization=None))])


def _share(checkpoint: Checkpoint, shard: Shard, key: str) -> float:
    if shard.world_size == 1 or "_proj" not in key:
        return 1
    copied = "k_proj" in key or "v_proj" in key
    return 1 / (min(shard.world_size, checkpoint.config.num_key_value_heads) if copied else shard.world_size)


def _working_bytes(checkpoint: Checkpoint, config: DecoderConfig, plan: ModelPlan) -> int:
    """Each buffer and a temporary like it; and the logits, with the float32 copies that draws make."""
    if plan.backend == "transformers":  # it runs one segment at a time, and makes logits for every row
        rows, drawn, width = (
            config.prefill_chunk,
            config.prefill_chunk,
            16 * checkpoint.config.get_text_config().hidden_size,
        )
    else:
        rows, drawn = 2 * config.prefill_chunk + _ROWS * config.max_batch, _DRAWN_ROWS * config.max_batch
        width = sum((buffer_widths(checkpoint.config, plan.shard) | {Buffer.LOGITS: 0}).values())
    return _OVERHEAD + 2 * rows * width * _float_bytes(checkpoint, plan) + 12 * drawn * checkpoint.vocab_size


def _total(demands: Iterable[MemoryRequirement], level: int) -> int:
    return sum(own.bytes(level) for own in demands)


def _fixes(demands: Mapping[str, MemoryRequirement], free: int) -> Iterator[str]:
    """Each would do by itself."""
    if sum(replace(own, least=min(own.least, _LEAST_TOKENS)).bytes() for own in demands.values()) <= free:
        yield "a lower cache_tokens"
    if len(demands) > 1 and all(own.bytes() <= free for own in demands.values()):
        yield "a device for each (placement: ray)"
    largest = max(demands.values(), key=MemoryRequirement.bytes)
    room = free - sum(own.bytes() for own in demands.values() if not own.remedies)
    for kind in largest.remedies:
        if setting := next((setting for setting, taken in kind if taken <= room), None):
            yield setting if setting.startswith("quantization") else f"{setting} and a device for each part"


def _gb(count: float) -> str:
    return f"{count / 1e9:.1f} GB"
