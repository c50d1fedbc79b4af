"""`DenoiserSpec`: how a diffusion model attends and predicts, as its family and its config state it."""

from dataclasses import dataclass
from typing import Literal

AttentionKind = Literal["full", "block"]
# Where blocks end: at multiples of their size, counting back and on from the prompt's end, or with the prompt as one.
BlockGrid = Literal["absolute", "prompt-end", "prompt-block"]


@dataclass(frozen=True, kw_only=True)
class DenoiserSpec:
    """A diffusion model's properties. A field is None if the files do not state it, and an option must then do so."""

    mask_id: int | None
    attention: AttentionKind | None
    shifted: bool = False  # whether the row before a position holds its logits
    grid: BlockGrid = "prompt-block"
    block_size: int | None = None  # the size that the model was trained with, under block attention
    canvas: int | None = None  # the reply length that the model was trained on, if there was only one
    infills: bool = False  # whether it is a masked language model, which fills its prompt's masks with no KV cache
