"""From a method's options to its parts, and to the canvas of one request."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from outrider.pipelines.diffusion import basics
from outrider.pipelines.diffusion.canvas import Canvas, Geometry
from outrider.pipelines.diffusion.parts import PARTS, Parts
from outrider.pipelines.sequence import Request
from outrider.platform.errors import InputError
from outrider.platform.models.denoising import Attention, Denoising, Grid
from outrider.platform.sampling import SamplingParams
from outrider.platform.schema import Checked, option

if TYPE_CHECKING:
    from outrider.platform.models.checkpoint import Checkpoint

PLAIN_PARTS = {
    kind.slot: kind.name
    for kind in (
        basics.Sequential,
        basics.ExactCache,
        basics.Probability,
        basics.Quota,
        basics.OneBranch,
        basics.NoEarlyStop,
    )
}
_USUAL_BLOCK = 32


@dataclass(frozen=True)
class CanvasOptions(Checked):
    """How a diffusion model is read. Each defaults to what its checkpoint says, and a baseline must share them."""

    block_size: int | None = option(None, "Of a diffusion model: the trained one, or else 32", low=1, high=65536)
    attention: Attention | None = option(None, "Of a diffusion model: full, or block for block-causal")
    grid: Grid | None = option(None, "Of a diffusion model: where its blocks lie")
    shifted: bool | None = option(None, "Of a diffusion model: whether a position's logits are in the row before")
    mask_id: int | None = option(None, "Of a diffusion model: its mask token", low=0)


def canvas_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a method's options that its baseline must have too."""
    return {key: value for key, value in values.items() if key in CanvasOptions.__dataclass_fields__}


def make_parts(options: CanvasOptions) -> Parts:
    def make(slot: str) -> Any:
        kind: Any = PARTS[slot][getattr(options, slot, PLAIN_PARTS[slot])]
        return kind(**{f.name: getattr(options, f.name, f.default) for f in dataclasses.fields(kind)})

    return Parts(**{slot: make(slot) for slot in PLAIN_PARTS})


class Recipe:
    def __init__(self, options: CanvasOptions, checkpoint: "Checkpoint") -> None:
        """Refuses what cannot be combined."""
        assert checkpoint.denoising
        self._options, self._checkpoint, parts = options, checkpoint, make_parts(options)
        given = {key: value for key, value in canvas_values(vars(options)).items() if value is not None}
        # Pipelined blocks bring their own attention to a decoder. No other part changes how a model is read.
        imposed = parts.blocks.attention == "block" and not checkpoint.denoising.infills
        needed: dict[str, Any] = {"attention": "block"} if imposed else {}
        self.reading: Denoising = dataclasses.replace(checkpoint.denoising, **needed | given)
        _check_reading(self.reading, checkpoint)
        _check_parts(parts, self.reading)
        for each in parts:
            each.load(checkpoint)
            if each.fitted_block_size not in (None, self.block_size):
                size = each.fitted_block_size
                raise InputError(f"{each.slot}={each.name} was fitted to blocks of {size}. Set block_size={size}.")
        self._parts = parts

    @cached_property
    def plain(self) -> "Recipe":
        """Its baseline."""
        return Recipe(CanvasOptions(**canvas_values(vars(self._options))), self._checkpoint)

    @property
    def block_size(self) -> int | None:
        """None if a whole text is one block."""
        trained = self.reading.block_size if self.reading.attention == "block" else None
        return self._options.block_size or trained or (None if self.reading.infills else _USUAL_BLOCK)

    def begin(self, request: Request, limit: int, window: int, end_ids: frozenset[int]) -> tuple[Canvas, Parts]:
        """`limit` is the longest that prompt and reply may be together."""
        reading, prompt = self.reading, request.prompt
        assert reading.attention and reading.mask_id is not None
        check_request(prompt, request.params, reading)
        blocked = reading.attention == "block"
        geometry = Geometry(
            start=0 if reading.infills else len(prompt),
            length=len(prompt) if reading.infills else min(window, len(prompt) + (reading.canvas or window)),
            block_size=self.block_size or len(prompt),
            attention=reading.attention,
            grid=reading.grid if blocked else "prompt-block",
            shifted=reading.shifted,
            mask_id=reading.mask_id,
            end_ids=end_ids,
        )
        if not reading.canvas and not reading.infills:  # a whole last block keeps max_tokens from changing the text
            geometry = dataclasses.replace(geometry, length=geometry.block(limit - 1).stop if blocked else limit)
        parts = Parts(*map(copy.copy, self._parts))
        for each in parts:
            each.geometry = geometry
            each.begin()
        tokens = np.array(prompt + [reading.mask_id] * (geometry.length - len(prompt)), np.int32)
        return Canvas(tokens, (tokens == reading.mask_id) & (np.arange(len(tokens)) >= geometry.start)), parts


def check_request(prompt: list[int], params: SamplingParams, reading: Denoising) -> None:
    usual = SamplingParams()
    penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
    for name in ("logprobs", "prompt_logprobs", "grammar", *penalties):
        if getattr(params, name) != getattr(usual, name):
            problem = f"{name} is defined from left to right, and a diffusion model has no such order. Drop it."
            raise InputError(problem, key=(name,))
    if reading.infills and params.stops:
        problem = "This model's reply is the whole text, so a stop string would cut the prompt. Drop stop."
        raise InputError(problem, key=("stop",))
    if reading.infills and reading.mask_id not in prompt:
        raise InputError(
            "This model fills the masks in a text, and the prompt has none. Add [MASK], or RoBERTa's <mask>."
        )


def encoded(checkpoint: "Checkpoint", name: str, text: str) -> list[int]:
    """The tokens of an option's text."""
    tokenizer = checkpoint.stock_tokenizer
    ids = [] if tokenizer is None else tokenizer.encode(text, add_special_tokens=False)
    if not ids or tokenizer.unk_token_id in ids:
        raise InputError(f"{name} is {text!r}, which {checkpoint.name} has no tokens for. Give another.")
    return ids


def _check_reading(reading: Denoising, checkpoint: "Checkpoint") -> None:
    name = checkpoint.name
    if reading.mask_id is None:
        raise InputError(f"{name} does not say which token is its mask. Give it with --set mask_id=ID.")
    if reading.mask_id >= checkpoint.vocabulary:
        raise InputError(f"mask_id is {reading.mask_id}, but the ids of {name} end at {checkpoint.vocabulary - 1}.")
    if reading.attention is None:
        raise InputError(f"{name} does not say how it attends. Give --set attention=full, or attention=block.")
    if reading.infills and (reading.attention != "full" or reading.shifted):
        raise InputError(f"{name} reads a whole text at once, so it has neither block attention nor a shift.")


def _check_parts(parts: Parts, reading: Denoising) -> None:
    for each in parts:
        if each.attention not in (None, reading.attention):
            raise InputError(
                f"{each.slot}={each.name} needs {each.attention} attention, and this model has {reading.attention}. "
                f"Choose another {each.slot}, or --set attention={each.attention} if it was trained for both."
            )
        if other := each.conflict(parts):
            raise InputError(f"{each.slot}={each.name} cannot be combined with {other.slot}={other.name}.")
    if reading.infills and not parts.cache.exact:
        raise InputError(
            f"A masked language model has no cache, so cache={parts.cache.name} cannot work. Set cache=none."
        )
