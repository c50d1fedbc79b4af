"""Whether a decoder's models fit their devices. In this process that is found without loading them."""

from dataclasses import dataclass, replace

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.registry.method import resolve_method
from outrider.pipelines.workers.spec import WorkerSpec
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
    role: str
    model: str
    architecture: str
    backend: str
    device: str
    weights: str
    weight_bytes: int  # over all its devices
    cache_bytes_per_token: int
    cache_tokens: int
    window: int
    vocabulary: int
    note: str


def model_footprints(decoder: Decoder) -> list[ModelFootprint]:
    config, (method, options) = decoder.config, resolve_method(decoder.config)
    if seats := decoder.check_weights(
        with_draft=not method.requirements(options).draft.generates
    ):  # a draft model that writes may have any tokenizer
        fits = [_planned_footprint(_checkpoint(decoder, seat.role), config, seat) for seat in seats.values()]
    else:
        decoder.start()
        fits = [_loaded_footprint(decoder, role) for role in ("target", "draft") if role in decoder.model_info]
    layout = decoder.check(config)
    if writer := layout.get("writer"):
        own = replace(config, quantization={"draft": config.quantization.get("draft")})
        fits[1:] = [_planned_footprint(Checkpoint(config.draft_source), own, writer)]
    if (head := decoder.head) and len(fits) > 1:  # it may have been planned in its target's shape
        fits[1] = replace(
            fits[1], model=head.name, architecture=head.description.split(" ", 1)[1], weight_bytes=head.weight_bytes
        )
    return [*fits, _reward_footprint(config, options)] if "reward 1" in layout else fits


def _reward_footprint(config: DecoderConfig, settings: ScorerSettings) -> ModelFootprint:
    if is_function_name(name := str(config.reward)):
        return ModelFootprint("reward", name, "a function", "python", "cpu", "none", 0, 0, 0, 0, 0, "")
    plan = plan_scorer(config, settings)
    own = _footprint_of_plan("reward", plan.checkpoint, plan.model)
    return replace(own, architecture=f"{own.architecture}, read as {plan.spec.format}")


def _planned_footprint(checkpoint: Checkpoint, config: DecoderConfig, seat: WorkerSpec) -> ModelFootprint:
    return _footprint_of_plan(seat.role, checkpoint, plan_model(checkpoint, seat.worker_config(config), seat.role))


def _footprint_of_plan(role: RoleName, checkpoint: Checkpoint, plan: ModelPlan) -> ModelFootprint:
    how = plan.backend, plan.device, weight_format(checkpoint, plan), plan.quantization
    return _footprint(
        role, checkpoint, how, weight_bytes(checkpoint, plan), kv_bytes_per_token(checkpoint, plan), plan.num_kv_slots
    )


def _loaded_footprint(decoder: Decoder, role: RoleName) -> ModelFootprint:
    """Only an actor knows its own machine."""
    first = decoder.model_info[role]
    parts = [
        loaded
        for worker, loaded in decoder.model_info.items()
        if decoder.placement_plan[worker].role == role and worker != "writer"
    ]
    sizes = sum(p.weight_bytes for p in parts), sum(p.slot_bytes for p in parts), min(p.cache_tokens for p in parts)
    return _footprint(
        role, _checkpoint(decoder, role), (first.backend, first.device, first.weights, first.quantization), *sizes
    )


def _checkpoint(decoder: Decoder, role: RoleName) -> Checkpoint:
    return (
        role == "draft" and (decoder.head.checkpoint if decoder.head else decoder.draft_checkpoint)
    ) or decoder.checkpoint


def _footprint(
    role: str, checkpoint: Checkpoint, how: _Runtime, weights: int, slot: int, tokens: int
) -> ModelFootprint:
    backend, device, held, quantization = how
    held = quantization if quantization and backend == "triton" else held
    notes = []
    if any(getattr(checkpoint.config.get_text_config(), name, None) for name in _MOE_KEYS):
        notes.append("A mixture of experts runs through the transformers adapter, without outrider's kernels.")
    if checkpoint.is_fp8 and backend == "triton" and not quantization:
        held = "FP8"
    elif checkpoint.is_fp8:
        notes.append(f"Its FP8 weights are converted to {held}. Only the triton back end keeps them.")
    kind, window, vocabulary = checkpoint.config.model_type, checkpoint.max_model_len, checkpoint.vocab_size
    return ModelFootprint(
        role, checkpoint.name, kind, backend, device, held, weights, slot, tokens, window, vocabulary, " ".join(notes)
    )
