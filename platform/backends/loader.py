"""Chooses how a role's model will run, which can be refused early, and then loads it."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from outrider.platform.backends import triton
from outrider.platform.backends.cpu import bindings
from outrider.platform.backends.cpu.model import CModel, CTensorParallelModel
from outrider.platform.backends.cpu.weight_packing import BFLOAT16_INPUTS
from outrider.platform.backends.torch.model import TorchModel
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig, Hardware, RoleName
from outrider.platform.core.errors import InputError
from outrider.platform.core.model import Model
from outrider.platform.models.architectures.base import head_dim
from outrider.platform.models.builder import check_shape, decoder_program
from outrider.platform.models.draft.reduced_vocab import TrimmedModel, TrimmedVocab
from outrider.platform.models.ops import Program
from outrider.platform.models.registry import has_sliding_window, is_native
from outrider.platform.models.sharding import UNSHARDED, Shard
from outrider.platform.profiling import machine

log = logging.getLogger(__name__)

BackendName = Literal["c", "triton", "torch", "transformers"]

_CACHE_SHARE = {
    "target": 0.25,
    "draft": 0.1,
    "reward": 0.1,
}  # of the free memory, unless a budget sizes the cache. On a CPU only slots in use cost any
_CANVASES = 16  # that a diffusion request may hold at once, as branches
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


@dataclass(frozen=True)
class ModelPlan:
    backend: BackendName
    device: str
    dtype: str
    quantization: str | None
    threads: int
    num_kv_slots: int
    batch_invariant: bool = False
    shard: Shard = UNSHARDED
    bfloat16_activations: bool = False  # of products with bfloat16 weights, on the C back end
    trim: TrimmedVocab | None = None  # of a drafter's head


def resolve_device(config: DecoderConfig) -> Hardware:
    if config.device != "auto":
        return config.device
    return "cpu" if config.backend == "c" else machine.best_device()


def plan_model(
    checkpoint: Checkpoint,
    config: DecoderConfig,
    role: RoleName,
    sharers: int = 1,
    part: float = 1,
    language_model: bool = True,
    shard: Shard = UNSHARDED,
) -> ModelPlan:
    """Reads no weights. `sharers` models use the cores at once, and this `part` of the layers is on the device.

    A model that is read through another head, such as a classifier, need not be a `language_model`.
    """
    device = resolve_device(config)
    if not machine.has_device(device):
        raise InputError(
            f"torch finds no {device} device here. Use device: cpu, or install a torch build for {device}."
        )
    if role == "draft" and checkpoint.denoiser_spec:
        raise InputError(f"{checkpoint.name} is a diffusion model, and cannot draft. Give a causal language model.")
    if language_model:
        _check_language_model(checkpoint)
    backend = _backend(checkpoint, config, device)
    # A drafter cannot change the output, so it is quantised wherever that makes it faster.
    quantization = config.quantization.get(role, "int8" if role == "draft" and backend == "c" else None)
    if quantization in ("int8", "int4") and backend == "transformers":
        raise InputError(
            f"{checkpoint.name} runs through transformers, where it cannot be quantised. Drop quantization."
        )
    dtype = "float32" if config.dtype == "auto" and device == "cpu" and backend != "c" else config.dtype
    threads = config.threads or max(1, machine.default_threads() // sharers)
    each = math.ceil(float32_slot_bytes(checkpoint) * part)
    fitting = int(machine.memory(device).free * _CACHE_SHARE[role]) // each
    needed = (config.cache_tokens or 0) * each // (1 if backend == "c" or dtype == "float32" else 2) // shard.world_size
    if needed > machine.memory_bytes(device):
        raise InputError(
            f"cache_tokens: {config.cache_tokens} takes {needed / 1e9:.1f} GB for {checkpoint.name}, and the {device} "
            f"has {machine.memory_bytes(device) / 1e9:.1f} GB. Lower it, or leave it out."
        )
    capacity = config.cache_tokens or max(2, min(fitting, max_useful_slots(checkpoint, config)))
    quantization = None if quantization == "none" else quantization
    invariant = config.batch_invariant and role != "draft"  # a drafter cannot change the output
    if invariant and backend not in ("c", "triton"):
        raise InputError(
            f"batch_invariant needs the triton or c back end, and {checkpoint.name} runs on {backend} here. Drop it."
        )
    trim = TrimmedVocab.of(config.draft_vocabulary, checkpoint) if role == "draft" and config.draft_vocabulary else None
    if trim and backend == "transformers":
        raise InputError(
            f"{checkpoint.name} runs through transformers, where its head cannot be trimmed. Drop draft_vocabulary."
        )
    rounds = config.activations == "bfloat16"
    return ModelPlan(backend, device, dtype, quantization, threads, capacity, invariant, shard, rounds, trim)


def load_model(checkpoint: Checkpoint, plan: ModelPlan, layers: range | None = None) -> Model:
    """With `layers`, only that stage of the model."""
    depth = checkpoint.config.get_text_config().num_hidden_layers
    if layers is not None and not (0 <= layers.start < layers.stop <= depth and layers.step == 1):
        raise ValueError(f"{layers} is not a stage of the {depth} layers of {checkpoint.name}.")
    if checkpoint.is_oracle:
        from outrider.platform.backends.simulated.oracle import OracleDenoiser  # it imports this module

        return OracleDenoiser(checkpoint, plan)
    held_as = weight_format(checkpoint, plan)
    if plan.backend != "transformers":
        return load_program(decoder_program(checkpoint, layers, shard=plan.shard), plan, held_as)
    dtype = prepare_torch(plan, held_as)
    # transformers' model code takes seconds to import.
    from outrider.platform.backends.hf.causal_lm import TransformersModel
    from outrider.platform.backends.hf.masked_lm import TransformersMaskedLM

    if checkpoint.denoiser_spec:
        if layers not in (None, range(depth)):
            raise InputError(f"{checkpoint.name} is a masked language model, and cannot be cut into stages.")
        return TransformersMaskedLM(checkpoint, plan.device, dtype, plan.num_kv_slots)
    return TransformersModel(
        checkpoint, plan.device, dtype, plan.num_kv_slots, None if layers == range(depth) else layers
    )


def load_program(program: Program, plan: ModelPlan, held_as: str) -> Model:
    if plan.trim and plan.trim.fits(program):
        return TrimmedModel(load_program(plan.trim.cut(program), replace(plan, trim=None), held_as), plan.trim)
    if plan.backend == "c":
        format = BFLOAT16_INPUTS if plan.bfloat16_activations and held_as == "bfloat16" else held_as
        return (CTensorParallelModel if plan.shard.collectives else CModel)(
            program, format, plan.num_kv_slots, plan.threads
        )
    dtype = prepare_torch(plan, held_as)
    if plan.backend == "triton":
        from outrider.platform.backends.triton.model import TritonModel  # it imports Triton

        return TritonModel(program, plan.device, dtype, plan.quantization, plan.num_kv_slots, plan.batch_invariant)
    return TorchModel(program, plan.device, dtype, plan.quantization, plan.num_kv_slots)


def prepare_torch(plan: ModelPlan, held_as: str) -> torch.dtype:
    if plan.device == "cpu":
        torch.set_num_threads(plan.threads)
    return getattr(torch, held_as)


def weight_format(checkpoint: Checkpoint, plan: ModelPlan) -> str:
    """How the weights will be held. This fetches them, and checks that their files are whole."""
    stored = str(checkpoint.dtype).removeprefix("torch.")
    if plan.quantization and plan.backend == "c":
        return plan.quantization
    held = stored if plan.dtype == "auto" else plan.dtype
    return "float16" if held == "bfloat16" and not machine.has_bfloat16(plan.device) else held


def max_useful_slots(checkpoint: Checkpoint, config: DecoderConfig) -> int:
    """The most slots that a full batch could hold."""
    return config.max_batch * checkpoint.max_model_len * (_CANVASES if checkpoint.denoiser_spec else 1)


def float32_slot_bytes(checkpoint: Checkpoint) -> int:
    """What one token costs in a float32 cache."""
    config = checkpoint.config.get_text_config()
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return 2 * 4 * config.num_hidden_layers * kv_heads * head_dim(config)


def _backend(checkpoint: Checkpoint, config: DecoderConfig, device: str) -> BackendName:
    kind = checkpoint.config.model_type
    if not is_native(checkpoint.config):
        if name := {"c": "C", "triton": "triton"}.get(config.backend):
            raise InputError(f"The {name} back end does not run {checkpoint.name} ({kind}). Use backend: auto.")
        return "transformers"
    check_shape(checkpoint)
    if config.backend == "c" and device != "cpu":
        raise InputError(f"The C back end runs on the CPU, not on {device}. Use backend: torch.")
    if config.backend == "triton" and (lack := triton.unavailable_reason(device)):
        raise InputError(f"The triton back end {lack}")
    if config.backend == "triton" or (
        config.backend == "auto" and device == "cuda" and not triton.unavailable_reason(device)
    ):
        return "triton"
    if config.backend == "torch" or device != "cpu":
        return "torch"
    if (obstacle := _c_obstacle()) and config.backend == "c":
        raise InputError(f"The C back end is unavailable ({obstacle}). Install a C compiler, or use backend: torch.")
    return "torch" if obstacle else "c"


def _check_language_model(checkpoint: Checkpoint) -> None:
    if not checkpoint.denoiser_spec:
        _check_causal(checkpoint)
    elif not checkpoint.denoiser_spec.infills:
        _check_denoiser(checkpoint)


def _check_causal(checkpoint: Checkpoint) -> None:
    config, text = checkpoint.config, checkpoint.config.get_text_config()
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    declared = config.architectures or [causal]
    if not causal or config.is_encoder_decoder or not any(a == causal or a.endswith("ForCausalLM") for a in declared):
        raise InputError(f"{checkpoint.name} is a {declared[0] or config.model_type}. Give a causal language model.")
    mixed = set(getattr(text, "layer_types", None) or ()) - _ATTENTION
    if not hasattr(text, "num_attention_heads") or mixed or (not is_native(config) and _is_stateful(causal)):
        raise InputError(
            f"{checkpoint.name} has recurrent layers, whose state cannot be rolled back after a rejected draft. "
            "Only models built on attention are supported."
        )


def _check_denoiser(checkpoint: Checkpoint) -> None:
    """The adapter and sliding windows both take it that no row sees a later one."""
    if not is_native(checkpoint.config) or has_sliding_window(checkpoint.config):
        raise InputError(
            f"{checkpoint.name} ({checkpoint.config.model_type}) cannot run as a diffusion model. "
            "Use one built on Llama, Qwen2 or Qwen3, with SiLU, plain RoPE and no sliding window."
        )


def _is_stateful(architecture: str) -> bool:
    """Not every hybrid lists its layers' types, but transformers marks those that assisted decoding must refuse."""
    return getattr(getattr(transformers, architecture, None), "_is_stateful", False)


@cache
def _c_obstacle() -> str | None:
    try:
        bindings.load_library()
    except bindings.KernelsUnavailable as error:
        log.warning("The C kernels are unavailable (%s), so the slower torch back end is used.", error)
        return str(error)
    return None
