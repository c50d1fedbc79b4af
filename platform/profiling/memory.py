"""How much device memory each model needs, and how the models on one device divide the rest among their KV caches."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from outrider.platform.backends.cpu.weight_packing import quantized_bytes_per_weight
from outrider.platform.backends.loader import ModelPlan, cache_bytes, max_useful_slots, weight_format
from outrider.platform.backends.quantization import lm_head_quantization
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.checkpoints.weight_files import QuantizedType
from outrider.platform.config import CPU_PREFILL_CHUNK, DecoderConfig
from outrider.platform.core.capabilities import Capability
from outrider.platform.core.errors import InputError
from outrider.platform.kv_cache.spec import CacheBytes, HybridCacheSpec, cache_size
from outrider.platform.models.builder import dry_ops, lm_head_name, written_widths
from outrider.platform.models.lora import num_padded_factors
from outrider.platform.models.ops import Buffer, Experts
from outrider.platform.models.registry import TIED_WEIGHTS, architecture, tensor_parallel_sizes
from outrider.platform.models.sharding import Shard
from outrider.platform.weights.fp8 import FP8, MAX_SCALE_GROUP
from outrider.platform.weights.ggml import is_ggml_type
from outrider.platform.weights.ggml_blocks import UNPACKED_TYPES

if TYPE_CHECKING:
    from outrider.platform.models.draft.head import DraftHead

_WEIGHT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 17 / 16, "int5": 11 / 16, "int4": 9 / 16}
_LAYER = re.compile(r"\.(\d+)\.")
_PER_LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"
_TRITON_PADDING = 1.06  # at most, since it keeps a quantised weight's scales wider than the file does
_MIN_TOKENS = 1024  # the smallest useful KV cache, unless cache_tokens asks for less
_OVERHEAD = 600 << 20  # a process's CUDA context, its libraries' workspaces and its graphs
_ROWS, _SAMPLED_ROWS = 16, 4  # assumed for each request in a pass of a full batch
_GRAPH_ROWS = 512  # of the activation buffers that the triton back end keeps for its graphs
_ATTENTION_SCRATCH = 32  # bytes for each value of batch-invariant attention's output: 8 splits in float32
# While the triton back end loads, it packs or checks this many weights at once, with these bytes for each.
_LOADED_AT_ONCE, _LOADING_SCRATCH = 1 << 25, 20
_CACHES_SHARE = 0.9  # of the remaining memory. The rest is for wider passes and for fragmentation
_SHARED_GPU_SHARE = 0.25  # used instead when another engine will load the model as well
_DEVICE_FOR_EACH = " and a device for each part"


@dataclass(frozen=True)
class MemoryRequirement:
    """The device memory that one model needs, in bytes, and the limits on the size of its KV cache."""

    model: str
    weights: int
    cache: CacheBytes
    working: int  # for activations and CUDA graphs, or for loading the weights if that takes more
    min_tokens: int
    max_tokens: int
    hybrid_cache: HybridCacheSpec | None = None
    # Settings that would shrink the model, each with the fewest bytes that it would then need. They are grouped by
    # kind, with the mildest of each kind first.
    alternatives: tuple[tuple[tuple[str, int], ...], ...] = ()
    hidden_states: int = 0  # of the target, which a draft head reads. The target's device needs this room too

    def with_hidden_states(self, num_bytes: int) -> "MemoryRequirement":
        """A target's requirement, with room for the hidden states that it gives to a draft head."""
        larger = tuple(tuple((setting, size + num_bytes) for setting, size in kind) for kind in self.alternatives)
        return replace(self, working=self.working + num_bytes, alternatives=larger)

    def tokens(self, num_tokens: int) -> int:
        return min(max(num_tokens, self.min_tokens), self.max_tokens)

    def bytes(self, num_tokens: int = 0) -> int:
        return self.weights + self.working + self.cache.total(cache_size(self.tokens(num_tokens), self.hybrid_cache))


def memory_requirement(
    checkpoint: Checkpoint, config: DecoderConfig, plan: ModelPlan, layers: range | None = None
) -> MemoryRequirement:
    """Reads the files' headers. Off a GPU only the weights count, since a KV slot costs nothing until it is used."""
    weights = weight_bytes(checkpoint, plan, layers)
    if plan.device != "cuda":
        return MemoryRequirement(checkpoint.name, weights, CacheBytes(0), 0, plan.num_kv_slots, plan.num_kv_slots)
    max_tokens = config.cache_tokens or max_useful_slots(checkpoint, config)
    min_tokens = config.cache_tokens or min(max_tokens, _MIN_TOKENS)
    cache, working = planned_cache_bytes(checkpoint, plan, layers), _working_bytes(checkpoint, config, plan)
    return MemoryRequirement(checkpoint.name, weights, cache, working, min_tokens, max_tokens, plan.hybrid_cache)


def head_layer_fraction(head: "DraftHead") -> float:
    """A head's KV cache is this fraction of its checkpoint's."""
    return max(1, head.num_layers) / head.checkpoint.num_layers


def head_requirement(head: "DraftHead", config: DecoderConfig, plan: ModelPlan) -> MemoryRequirement:
    whole = memory_requirement(head.checkpoint, config, plan)
    cache = CacheBytes(*(round(head_layer_fraction(head) * size) for size in whole.cache))
    embedding_bytes = head.embedding_size * (4 if plan.dtype == "float32" else 2) * (plan.backend == "triton")
    # Each state is in a buffer of the target's pass, and in a float32 copy.
    state_bytes = head.target.config.get_text_config().hidden_size * (_float_bytes(head.checkpoint, plan) + 4)
    states = head.num_aux_layers * _pass_rows(config, plan) * state_bytes if plan.device == "cuda" else 0
    own = replace(
        whole, model=head.name, weights=head.weight_bytes + embedding_bytes, cache=cache, hidden_states=states
    )
    return own.with_hidden_states(states)


def requirement_with_alternatives(
    checkpoint: Checkpoint, config: DecoderConfig, plan: ModelPlan, layers: range | None
) -> MemoryRequirement:
    """A target's requirement, with the settings that would make it smaller."""

    def alternative(setting: str, plan: ModelPlan, layers: range | None) -> tuple[str, int]:
        return setting, memory_requirement(checkpoint, config, plan, layers).bytes()

    def with_small_chunk(*settings: str, plan: ModelPlan) -> Iterator[tuple[str, int]]:
        if config.prefill_chunk_on(plan.device) > CPU_PREFILL_CHUNK:
            needed = memory_requirement(checkpoint, replace(config, prefill_chunk=CPU_PREFILL_CHUNK), plan, layers)
            yield " and ".join((*settings, f"prefill_chunk: {CPU_PREFILL_CHUNK}")), needed.bytes()

    def quantized() -> Iterator[tuple[str, int]]:
        for kind in ("int8", "int4") if plan.supports(Capability.PACKED_WEIGHTS) else ():
            setting, packed = f"quantization: {{target: {kind}}}", replace(plan, quantization=kind)
            yield alternative(setting, packed, layers)
            yield from with_small_chunk(setting, plan=packed)

    def sharded(ranks: int) -> tuple[str, int]:
        return alternative(f"tensor_parallel: {ranks}{_DEVICE_FOR_EACH}", replace(plan, shard=Shard(0, ranks)), layers)

    def staged(stages: int) -> tuple[str, int]:
        depth, setting = checkpoint.num_layers, f"pipeline_parallel: {stages}{_DEVICE_FOR_EACH}"
        # The first stage has the embedding, and the last has the head.
        ends = range(-(-depth // stages)), range(depth - depth // stages, depth)
        return max(alternative(setting, plan, end) for end in ends)

    sizes = tensor_parallel_sizes(checkpoint.config) if plan.supports(Capability.TENSOR_PARALLEL) else []
    wider = [count for count in sizes if count > plan.shard.world_size]
    inseparable = plan.backend != "transformers" and architecture(checkpoint.config).inseparable_layers
    max_stages = 1 if inseparable else min(checkpoint.num_layers, 16)
    kinds = (
        with_small_chunk(plan=plan),
        map(sharded, wider),
        (staged(stages) for stages in range(config.pipeline_parallel + 1, max_stages + 1)),
        quantized(),
    )
    return replace(memory_requirement(checkpoint, config, plan, layers), alternatives=tuple(map(tuple, kinds)))


def size_caches(requirements: Mapping[str, MemoryRequirement], free: int, share_gpu: bool = False) -> dict[str, int]:
    """The tokens in each model's KV cache. All get the same number, as far as their own limits allow."""
    spare = free - sum(own.weights + own.working for own in requirements.values())
    budget = free - spare * (1 - (_SHARED_GPU_SHARE if share_gpu else _CACHES_SHARE))
    sizes = range(max(own.max_tokens for own in requirements.values()) + 1)
    num_tokens = bisect_right(sizes, budget, key=partial(_total, requirements.values())) - 1
    return {role: own.tokens(num_tokens) for role, own in requirements.items()}


def out_of_memory_error(requirements: Mapping[str, MemoryRequirement], free: int, device: str) -> InputError | None:
    """The error to raise if the models do not fit together, even with their smallest KV caches."""
    if (needed := _total(requirements.values(), 0)) <= free:
        return None
    weights = sum(own.weights for own in requirements.values())
    roles = ", ".join(f"{_gb(own.weights)} for the {role} ({own.model})" for role, own in requirements.items())
    rest = f" With the least cache and room to compute, that is {_gb(needed)}." if needed > weights else ""
    fixes = list(_fixes(requirements, free))
    return InputError(
        f"The weights need {roles}.{rest} The {device} device has {_gb(free)} free. "
        + (f"It would fit with {', or with '.join(fixes)}." if fixes else "Choose a smaller model, or a larger device.")
    )


def weight_bytes(checkpoint: Checkpoint, plan: ModelPlan, layers: range | None = None) -> int:
    """The memory that the weights and the LoRA adapters of the planned stage and shard take, with every expert."""
    layers, native = layers or range(checkpoint.num_layers), plan.backend != "transformers"
    packed = plan.quantization if plan.supports(Capability.PACKED_WEIGHTS) else None  # torch only rounds them
    held = _WEIGHT_BYTES[packed or weight_format(checkpoint, plan)]
    total = _adapter_bytes(checkpoint, plan) * len(layers) / checkpoint.num_layers
    for key, (_, shape, stored) in checkpoint.tensors.items():
        layer = _LAYER.search(key)
        in_other_stage = layer and int(layer[1]) < checkpoint.num_layers and int(layer[1]) not in layers
        if not (in_other_stage or (native and key in (*TIED_WEIGHTS, _PER_LAYER_EMBEDDING))):
            fraction = _shard_fraction(checkpoint, plan.shard, key, int(layer[1])) if layer and len(shape) > 1 else 1
            total += math.prod(shape) * fraction * _bytes_per_weight(stored, plan, held)
    if native and (head := checkpoint.tensors.get(lm_head_name(checkpoint))) and layers.stop == checkpoint.num_layers:
        head_held = _WEIGHT_BYTES[lm_head_quantization(packed)] if packed else held
        total += math.prod(head[1]) * _bytes_per_weight(head[2], plan, head_held) / plan.shard.world_size
    if native and layers.start == 0 and plan.device != "cpu":  # a CPU reads the embeddings from the file
        embedding = checkpoint.tensors.get(TIED_WEIGHTS[0]) or head
        unquantized, floats = replace(plan, quantization=None), _float_bytes(checkpoint, plan)
        for _, shape, stored in filter(None, (embedding, checkpoint.tensors.get(_PER_LAYER_EMBEDDING))):
            total += math.prod(shape) * _bytes_per_weight(stored, unquantized, floats)
    return int(total)


def planned_cache_bytes(checkpoint: Checkpoint, plan: ModelPlan, layers: range | None = None) -> CacheBytes:
    """The bytes of a slot, a window slot and a snapshot in the planned stage and shard."""
    itemsize = 4 if plan.backend == "c" else _float_bytes(checkpoint, plan)
    return cache_bytes(checkpoint, itemsize, plan.hybrid_cache, layers, plan.shard, plan.kv_cache_dtype)


def _adapter_bytes(checkpoint: Checkpoint, plan: ModelPlan) -> int:
    """The triton back end pads every LoRA adapter to the largest rank."""
    if plan.backend == "triton":
        return num_padded_factors(checkpoint) * _float_bytes(checkpoint, plan)
    return sum(own.nbytes for own in checkpoint.adapters if own)


def _bytes_per_weight(stored: str | QuantizedType, plan: ModelPlan, held: float) -> float:
    """`held` is for plain weights. The `quantization` setting rounds those and FP8, but no other quantised weight."""
    if not isinstance(stored, QuantizedType) or plan.backend not in ("c", "triton"):
        return held
    if stored.name == FP8:
        return 1 + 4 / MAX_SCALE_GROUP if plan.backend == "triton" and not plan.quantization else held
    if plan.backend == "c":
        return quantized_bytes_per_weight(stored)
    is_widened = is_ggml_type(stored.name) and stored.name not in UNPACKED_TYPES
    return max(held, _WEIGHT_BYTES["float16"]) if is_widened else _TRITON_PADDING * stored.bits_per_weight / 8


def _float_bytes(checkpoint: Checkpoint, plan: ModelPlan) -> int:
    return int(_WEIGHT_BYTES[weight_format(checkpoint, replace(plan, quantization=None))])


def _shard_fraction(checkpoint: Checkpoint, shard: Shard, key: str, layer: int) -> float:
    """The part of a layer's matrix that a rank holds. Ranks that outnumber the key-value heads have copies of those."""
    if shard.world_size > 1 and layer < checkpoint.num_layers and (".k_proj." in key or ".v_proj." in key):
        return 1 / min(shard.world_size, architecture(checkpoint.config).layer_config(layer).num_key_value_heads)
    return 1 / shard.world_size


def _pass_rows(config: DecoderConfig, plan: ModelPlan) -> int:
    """The rows of a wide pass: two chunks of prompts, beside the drafts of a full batch."""
    return 2 * config.prefill_chunk_on(plan.device) + _ROWS * config.max_batch


def _working_bytes(checkpoint: Checkpoint, config: DecoderConfig, plan: ModelPlan) -> int:
    """Memory for a wide pass's activations and logits, or for loading if that takes more."""
    hidden, vocab_size = checkpoint.config.get_text_config().hidden_size, checkpoint.vocab_size
    itemsize, chunk = _float_bytes(checkpoint, plan), config.prefill_chunk_on(plan.device)
    if plan.backend == "transformers":  # it runs one segment at a time, and makes logits for every row
        return _OVERHEAD + chunk * (2 * 16 * hidden * itemsize + 12 * vocab_size)
    ops = list(dry_ops(checkpoint, shard=plan.shard))
    experts, widths = [op for op in ops if isinstance(op, Experts)], written_widths(ops)
    width = sum((widths | {Buffer.HIDDEN: hidden, Buffer.LOGITS: 0}).values())
    width += max((op.top_k * (3 * op.down[0].shape[1] + hidden) for op in experts), default=0)
    rows, sampled = _pass_rows(config, plan), _SAMPLED_ROWS * config.max_batch
    scored = max(sampled, chunk) if plan.role == "target" else sampled  # `prompt_logprobs` samples a whole chunk
    if plan.backend == "torch":  # with a temporary for each buffer, and two float32 copies of the logits
        return _OVERHEAD + 2 * rows * width * itemsize + 12 * scored * vocab_size
    buffers = (_GRAPH_ROWS + rows) * width * itemsize
    logits = ((_GRAPH_ROWS + scored) * itemsize + 4 * scored) * vocab_size  # the sampler adjusts a float32 copy
    attention = _ATTENTION_SCRATCH * rows * widths[Buffer.ATTENDED] if plan.batch_invariant else 0
    return _OVERHEAD + max(buffers + logits + attention, _loading_bytes(checkpoint, plan, experts))


def _loading_bytes(checkpoint: Checkpoint, plan: ModelPlan, experts: list[Experts]) -> int:
    """The triton back end holds a matrix twice while it joins that matrix's quantised chunks, or its experts."""
    sizes = [len(op.gate_up) * math.prod(op.gate_up[0].shape) for op in experts]
    if not (plan.quantization or checkpoint.quantized_types):
        return max(sizes, default=0) * _float_bytes(checkpoint, plan)
    head = checkpoint.vocab_size * checkpoint.config.get_text_config().hidden_size // plan.shard.world_size
    largest = max([head, *sizes])
    return int(largest * _WEIGHT_BYTES[plan.quantization or "int8"]) + min(largest, _LOADED_AT_ONCE) * _LOADING_SCRATCH


def _total(requirements: Iterable[MemoryRequirement], num_tokens: int) -> int:
    return sum(own.bytes(num_tokens) for own in requirements)


def _fixes(requirements: Mapping[str, MemoryRequirement], free: int) -> Iterator[str]:
    """Changes of which any one would make the models fit."""
    if sum(replace(own, min_tokens=min(own.min_tokens, _MIN_TOKENS)).bytes() for own in requirements.values()) <= free:
        yield "a lower cache_tokens"
    if len(requirements) > 1 and all(own.bytes() <= free for own in requirements.values()):
        yield "a device for each (placement: ray)"
    largest = max(requirements.values(), key=MemoryRequirement.bytes)
    budget = free - sum(own.bytes() for own in requirements.values() if not own.alternatives)
    for kind in largest.alternatives:
        if setting := next((setting for setting, taken in kind if taken <= budget), None):
            yield setting


def _gb(count: float) -> str:
    return f"{count / 1e9:.1f} GB"
