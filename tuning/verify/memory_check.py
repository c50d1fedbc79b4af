"""The memory that each of a decoder's models needs, for `outrider check`. Local models are sized without loading."""

from dataclasses import dataclass, replace

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.registry.method import resolve_method
from outrider.pipelines.workers.spec import FIRST_SCORER, WRITER, WorkerSpec
from outrider.platform.backends.loader import ModelPlan, plan_model, weight_format
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig, RoleName
from outrider.platform.models.reward.model_scorers import plan_scorer
from outrider.platform.models.reward.scorer import ScorerSettings
from outrider.platform.profiling.memory import kv_bytes_per_token, weight_bytes
from outrider.platform.scoring.user_functions import is_function_name

_MOE_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_Runtime = tuple[str, str, str, str | None]  # the back end, the device, the weights' type and their quantisation


@dataclass(frozen=True)
class ModelFootprint:
    """How one model is run, and the memory that it needs. The field names are printed by `check --json`."""

    role: str
    model: str
    architecture: str
    backend: str
    device: str
    weights: str
    weight_bytes: int  # over all its devices
    cache_bytes_per_token: int
    cache_tokens: int
    window: int  # max_model_len
    vocabulary: int  # vocab_size
    note: str


def model_footprints(decoder: Decoder) -> list[ModelFootprint]:
    """The footprints of the target, and of the draft and the reward if the method uses them."""
    config, (method, options) = decoder.config, resolve_method(decoder.config)
    # A draft model that generates a search's steps may have any tokenizer, so it is not checked against the target.
    if specs := decoder.check_weights(with_draft=not method.requirements(options).draft.generates):
        footprints = [_planned_footprint(_checkpoint(decoder, spec.role), config, spec) for spec in specs.values()]
    else:
        decoder.start()
        footprints = [_loaded_footprint(decoder, role) for role in ("target", "draft") if role in decoder.model_info]
    plan = decoder.check(config)
    if WRITER in plan:
        footprints[1:] = [_planned_footprint(Checkpoint(config.draft_source), config, plan[WRITER])]
    if (head := decoder.head) and len(footprints) > 1:  # a head may have been planned with its target's shape
        kind = head.description.split(" ", 1)[1]
        footprints[1] = replace(footprints[1], model=head.name, architecture=kind, weight_bytes=head.weight_bytes)
    return [*footprints, _reward_footprint(config, options)] if FIRST_SCORER in plan else footprints


def _reward_footprint(config: DecoderConfig, settings: ScorerSettings) -> ModelFootprint:
    if is_function_name(name := str(config.reward)):
        return ModelFootprint("reward", name, "a function", "python", "cpu", "none", 0, 0, 0, 0, 0, "")
    plan = plan_scorer(config, settings)
    footprint = _footprint_of_plan("reward", plan.checkpoint, plan.model)
    return replace(footprint, architecture=f"{footprint.architecture}, read as {plan.spec.format}")


def _planned_footprint(checkpoint: Checkpoint, config: DecoderConfig, spec: WorkerSpec) -> ModelFootprint:
    return _footprint_of_plan(spec.role, checkpoint, plan_model(checkpoint, spec.worker_config(config), spec.role))


def _footprint_of_plan(role: RoleName, checkpoint: Checkpoint, plan: ModelPlan) -> ModelFootprint:
    runtime = plan.backend, plan.device, weight_format(checkpoint, plan), plan.quantization
    sizes = weight_bytes(checkpoint, plan), kv_bytes_per_token(checkpoint, plan), plan.num_kv_slots
    return _footprint(role, checkpoint, runtime, sizes)


def _loaded_footprint(decoder: Decoder, role: RoleName) -> ModelFootprint:
    """Sums what the role's workers report. On Ray, only an actor knows its own machine."""
    info, plan = decoder.model_info[role], decoder.placement_plan
    parts = [part for name, part in decoder.model_info.items() if plan[name].role == role and name != WRITER]
    runtime = info.backend, info.device, info.weights, info.quantization
    sizes = sum(p.weight_bytes for p in parts), sum(p.slot_bytes for p in parts), min(p.cache_tokens for p in parts)
    return _footprint(role, _checkpoint(decoder, role), runtime, sizes)


def _checkpoint(decoder: Decoder, role: RoleName) -> Checkpoint:
    draft = decoder.head.checkpoint if decoder.head else decoder.draft_checkpoint
    return draft if role == "draft" and draft else decoder.checkpoint


def _footprint(role: str, checkpoint: Checkpoint, runtime: _Runtime, sizes: tuple[int, int, int]) -> ModelFootprint:
    """`sizes` are the bytes of the weights, the bytes of one token's KV cache, and the tokens that the cache holds."""
    backend, device, dtype, quantization = runtime
    dtype = quantization if quantization and backend == "triton" else dtype
    notes = []
    if any(getattr(checkpoint.config.get_text_config(), name, None) for name in _MOE_KEYS):
        notes.append("A mixture of experts runs through the transformers adapter, without outrider's kernels.")
    if checkpoint.is_fp8 and backend == "triton" and not quantization:
        dtype = "FP8"
    elif checkpoint.is_fp8:
        notes.append(f"Its FP8 weights are converted to {dtype}. Only the triton back end keeps them.")
    kind, limits = checkpoint.config.model_type, (checkpoint.max_model_len, checkpoint.vocab_size)
    return ModelFootprint(role, checkpoint.name, kind, backend, device, dtype, *sizes, *limits, " ".join(notes))
