"""From a method's options to its parts, and to the canvas of one request."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from outrider.pipelines.diffusion import basic_parts
from outrider.pipelines.diffusion.canvas import Canvas, CanvasGeometry
from outrider.pipelines.diffusion.parts import PARTS, DiffusionParts
from outrider.pipelines.engine.request import Request
from outrider.platform.core.errors import InputError
from outrider.platform.models.diffusion.spec import AttentionKind, BlockGrid, DenoiserSpec
from outrider.platform.sampling.params import SamplingParams
from outrider.platform.settings.schema import Checked, option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint

PLAIN_PARTS = {
    kind.slot: kind.name
    for kind in (
        basic_parts.SequentialBlocks,
        basic_parts.ExactCache,
        basic_parts.ProbabilityConfidence,
        basic_parts.QuotaCommit,
        basic_parts.NoBranching,
        basic_parts.NoEarlyStop,
    )
}
_USUAL_BLOCK = 32


@dataclass(frozen=True)
class CanvasOptions(Checked):
    """How a diffusion model is read. Each defaults to what its checkpoint says, and a baseline must share them."""

    block_size: int | None = option(None, "Of a diffusion model: the trained one, or else 32", low=1, high=65536)
    attention: AttentionKind | None = option(None, "Of a diffusion model: full, or block for block-causal")
    grid: BlockGrid | None = option(None, "Of a diffusion model: where its blocks lie")
    shifted: bool | None = option(None, "Of a diffusion model: whether a position's logits are in the row before")
    mask_id: int | None = option(None, "Of a diffusion model: its mask token", low=0)


def canvas_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a method's options that its baseline must have too."""
    return {key: value for key, value in values.items() if key in CanvasOptions.__dataclass_fields__}


def make_parts(options: CanvasOptions) -> DiffusionParts:
    def make(slot: str) -> Any:
        kind: Any = PARTS[slot][getattr(options, slot, PLAIN_PARTS[slot])]
        return kind(**{f.name: getattr(options, f.name, f.default) for f in dataclasses.fields(kind)})

    return DiffusionParts(**{slot: make(slot) for slot in PLAIN_PARTS})


class DenoisingPlan:
    def __init__(self, options: CanvasOptions, checkpoint: "Checkpoint") -> None:
        """Refuses what cannot be combined."""
        assert checkpoint.denoiser_spec
        self._options, self._checkpoint, parts = options, checkpoint, make_parts(options)
        given = {key: value for key, value in canvas_values(vars(options)).items() if value is not None}
        # Pipelined blocks bring their own attention to a decoder. No other part changes how a model is read.
        imposed = parts.blocks.attention == "block" and not checkpoint.denoiser_spec.infills
        needed: dict[str, Any] = {"attention": "block"} if imposed else {}
        self.spec: DenoiserSpec = dataclasses.replace(checkpoint.denoiser_spec, **needed | given)
        _check_reading(self.spec, checkpoint)
        _check_parts(parts, self.spec)
        for each in parts:
            each.load(checkpoint)
            if each.fitted_block_size not in (None, self.block_size):
                size = each.fitted_block_size
                raise InputError(f"{each.slot}={each.name} was fitted to blocks of {size}. Set block_size={size}.")
        self._parts = parts

    @cached_property
    def plain(self) -> "DenoisingPlan":
        """Its baseline."""
        return DenoisingPlan(CanvasOptions(**canvas_values(vars(self._options))), self._checkpoint)

    @property
    def block_size(self) -> int | None:
        """None if a whole text is one block."""
        trained = self.spec.block_size if self.spec.attention == "block" else None
        return self._options.block_size or trained or (None if self.spec.infills else _USUAL_BLOCK)

    def begin(
        self, request: Request, limit: int, window: int, end_ids: frozenset[int]
    ) -> tuple[Canvas, DiffusionParts]:
        """`limit` is the longest that prompt and reply may be together."""
        reading, prompt = self.spec, request.prompt
        assert reading.attention and reading.mask_id is not None
        validate_diffusion_request(prompt, request.params, reading)
        blocked = reading.attention == "block"
        geometry = CanvasGeometry(
            start=0 if reading.infills else len(prompt),
            length=len(prompt) if reading.infills else min(window, len(prompt) + (reading.canvas or window)),
            block_size=self.block_size or len(prompt),
            attention=reading.attention,
            grid=reading.grid if blocked else "prompt-block",
            shifted=reading.shifted,
            mask_id=reading.mask_id,
            eos_token_ids=end_ids,
        )
        if not reading.canvas and not reading.infills:  # a whole last block keeps max_tokens from changing the text
            geometry = dataclasses.replace(geometry, length=geometry.block(limit - 1).stop if blocked else limit)
        parts = DiffusionParts(*map(copy.copy, self._parts))
        for each in parts:
            each.geometry = geometry
            each.begin()
        tokens = np.array(prompt + [reading.mask_id] * (geometry.length - len(prompt)), np.int32)
        return Canvas(tokens, (tokens == reading.mask_id) & (np.arange(len(tokens)) >= geometry.start)), parts


def validate_diffusion_request(prompt: list[int], params: SamplingParams, reading: DenoiserSpec) -> None:
    usual = SamplingParams()
    penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
    for name in ("logprobs", "prompt_logprobs", "grammar", *penalties):
        if getattr(params, name) != getattr(usual, name):
            problem = f"{name} is defined from left to right, and a diffusion model has no such order. Drop it."
            raise InputError(problem, key=(name,))
    if reading.infills and params.stop_strings:
        problem = "This model's reply is the whole text, so a stop string would cut the prompt. Drop stop."
        raise InputError(problem, key=("stop",))
    if reading.infills and reading.mask_id not in prompt:
        raise InputError(
            "This model fills the masks in a text, and the prompt has none. Add [MASK], or RoBERTa's <mask>."
        )


def encode_option(checkpoint: "Checkpoint", name: str, text: str) -> list[int]:
    """The tokens of an option's text."""
    tokenizer = checkpoint.hf_tokenizer
    ids = [] if tokenizer is None else tokenizer.encode(text, add_special_tokens=False)
    if not ids or tokenizer.unk_token_id in ids:
        raise InputError(f"{name} is {text!r}, which {checkpoint.name} has no tokens for. Give another.")
    return ids


def _check_reading(reading: DenoiserSpec, checkpoint: "Checkpoint") -> None:
    name = checkpoint.name
    if reading.mask_id is None:
        raise InputError(f"{name} does not say which token is its mask. Give it with --set mask_id=ID.")
    if reading.mask_id >= checkpoint.vocab_size:
        raise InputError(f"mask_id is {reading.mask_id}, but the ids of {name} end at {checkpoint.vocab_size - 1}.")
    if reading.attention is None:
        raise InputError(f"{name} does not say how it attends. Give --set attention=full, or attention=block.")
    if reading.infills and (reading.attention != "full" or reading.shifted):
        raise InputError(f"{name} reads a whole text at once, so it has neither block attention nor a shift.")


def _check_parts(parts: DiffusionParts, reading: DenoiserSpec) -> None:
    for each in parts:
        if each.attention not in (None, reading.attention):
            raise InputError(
                f"{each.slot}={each.name} needs {each.attention} attention, and this model has {reading.attention}. "
                f"Choose another {each.slot}, or --set attention={each.attention} if it was trained for both."
            )
        if other := each.find_conflict(parts):
            raise InputError(f"{each.slot}={each.name} cannot be combined with {other.slot}={other.name}.")
    if reading.infills and not parts.cache.exact:
        raise InputError(
            f"A masked language model has no cache, so cache={parts.cache.name} cannot work. Set cache=none."
        )
