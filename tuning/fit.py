"""Whether a decoder's models fit their devices. In this process that is found without loading them."""

from dataclasses import dataclass, replace

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.layout import Seat
from outrider.pipelines.method import resolve
from outrider.platform.config import DecoderConfig, RoleName
from outrider.platform.functions import names_function
from outrider.platform.loading import ModelPlan, plan_model, weight_type
from outrider.platform.memory import cache_bytes, weight_bytes
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.rewards.loading import plan_scorer
from outrider.platform.rewards.settings import ScorerSettings

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_How = tuple[str, str, str, str | None]  # the back end, the device, the weights' type and their quantisation


@dataclass(frozen=True)
class Fit:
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


def fit(decoder: Decoder) -> list[Fit]:
    config, (method, options) = decoder.config, resolve(decoder.config)
    if seats := decoder.check_weights(with_draft=not method.writes):  # a draft model that writes may have any tokenizer
        fits = [_planned(_checkpoint(decoder, seat.role), config, seat) for seat in seats.values()]
    else:
        decoder.start()
        fits = [_loaded(decoder, role) for role in ("target", "draft") if role in decoder.loaded]
    layout = decoder.check(config)
    if writer := layout.get("writer"):
        own = replace(config, quantization={"draft": config.quantization.get("draft")})
        fits[1:] = [_planned(Checkpoint(config.draft_source), own, writer)]
    if (head := decoder.head) and len(fits) > 1:  # it may have been planned in its target's shape
        fits[1] = replace(
            fits[1], model=head.name, architecture=head.kind.split(" ", 1)[1], weight_bytes=head.weight_bytes
        )
    return [*fits, _reward(config, options)] if "reward 1" in layout else fits


def _reward(config: DecoderConfig, settings: ScorerSettings) -> Fit:
    if names_function(name := str(config.reward)):
        return Fit("reward", name, "a function", "python", "cpu", "none", 0, 0, 0, 0, 0, "")
    plan = plan_scorer(config, settings)
    own = _described("reward", plan.checkpoint, plan.model)
    return replace(own, architecture=f"{own.architecture}, read as {plan.reading.format}")


def _planned(checkpoint: Checkpoint, config: DecoderConfig, seat: Seat) -> Fit:
    return _described(seat.role, checkpoint, plan_model(checkpoint, seat.configure(config), seat.role))


def _described(role: RoleName, checkpoint: Checkpoint, plan: ModelPlan) -> Fit:
    how = plan.backend, plan.device, weight_type(checkpoint, plan), plan.quantization
    return _fit(role, checkpoint, how, weight_bytes(checkpoint, plan), cache_bytes(checkpoint, plan), plan.capacity)


def _loaded(decoder: Decoder, role: RoleName) -> Fit:
    """Only an actor knows its own machine."""
    first = decoder.loaded[role]
    parts = [
        loaded for host, loaded in decoder.loaded.items() if decoder.layout[host].role == role and host != "writer"
    ]
    sizes = sum(p.weight_bytes for p in parts), sum(p.slot_bytes for p in parts), min(p.cache_tokens for p in parts)
    return _fit(
        role, _checkpoint(decoder, role), (first.backend, first.device, first.weights, first.quantization), *sizes
    )


def _checkpoint(decoder: Decoder, role: RoleName) -> Checkpoint:
    return (
        role == "draft" and (decoder.head.shape if decoder.head else decoder.draft_checkpoint)
    ) or decoder.checkpoint


def _fit(role: str, checkpoint: Checkpoint, how: _How, weights: int, slot: int, tokens: int) -> Fit:
    backend, device, held, quantization = how
    held = quantization if quantization and backend == "triton" else held
    notes = []
    if any(getattr(checkpoint.config.get_text_config(), name, None) for name in _EXPERTS):
        notes.append("A mixture of experts runs through the transformers adapter, without outrider's kernels.")
    if checkpoint.is_fp8 and backend == "triton" and not quantization:
        held = "FP8"
    elif checkpoint.is_fp8:
        notes.append(f"Its FP8 weights are converted to {held}. Only the triton back end keeps them.")
    kind, window, vocabulary = checkpoint.config.model_type, checkpoint.window, checkpoint.vocabulary
    return Fit(
        role, checkpoint.name, kind, backend, device, held, weights, slot, tokens, window, vocabulary, " ".join(notes)
    )
