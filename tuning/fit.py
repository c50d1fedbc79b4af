"""Whether a decoder's models fit the machine, found without loading them."""

import math
from dataclasses import dataclass
from typing import Literal

from outrider.pipelines.decoder import Decoder
from outrider.platform import machine
from outrider.platform.errors import InputError
from outrider.platform.loading import plan_model, slot_bytes
from outrider.platform.models.checkpoint import Checkpoint

_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 17 / 16, "int4": 9 / 16}


@dataclass(frozen=True)
class Fit:
    role: str
    model: str
    architecture: str
    backend: str
    device: str
    weights: str
    weight_bytes: int
    cache_bytes_per_token: int  # in float32; a 16-bit cache on a GPU takes half
    cache_tokens: int
    window: int
    vocabulary: int


def fit(decoder: Decoder) -> list[Fit]:
    fits = [_fit(decoder, decoder.checkpoint, "target")]
    if decoder.draft_checkpoint:
        fits.append(_fit(decoder, decoder.draft_checkpoint, "draft"))
    needed, memory = sum(each.weight_bytes for each in fits), machine.memory_bytes(fits[0].device)
    if decoder.config.placement == "local" and needed > memory:
        raise InputError(
            f"The weights need {needed / 1e9:.1f} GB, and the {fits[0].device} has {memory / 1e9:.1f} GB. "
            "Choose a smaller model, or quantise the target."
        )
    return fits


def _fit(decoder: Decoder, checkpoint: Checkpoint, role: Literal["target", "draft"]) -> Fit:
    plan = plan_model(checkpoint, decoder.config, role)
    dtype = str(checkpoint.dtype).removeprefix("torch.") if plan.dtype == "auto" else plan.dtype
    held = plan.quantization if plan.quantization and plan.backend == "c" else dtype
    return Fit(
        role=role,
        model=checkpoint.name,
        architecture=checkpoint.config.model_type,
        backend=plan.backend,
        device=plan.device,
        weights=plan.quantization or dtype,
        weight_bytes=int(sum(math.prod(shape) for _, shape, _ in checkpoint.tensors.values()) * _BYTES[held]),
        cache_bytes_per_token=slot_bytes(checkpoint),
        cache_tokens=plan.capacity,
        window=checkpoint.window,
        vocabulary=checkpoint.vocabulary,
    )
