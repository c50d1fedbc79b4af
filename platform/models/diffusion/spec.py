"""How a diffusion model is to be read: what its family fixes, and what its config says."""

from dataclasses import dataclass
from typing import Literal

AttentionKind = Literal["full", "block"]
# Where blocks end: at multiples of their size, counting back and on from the prompt's end, or with the prompt as one.
BlockGrid = Literal["absolute", "prompt-end", "prompt-block"]


@dataclass(frozen=True, kw_only=True)
class DenoiserSpec:
    """`None` is for what the files do not say. The user's options must then supply it."""

    mask_id: int | None
    attention: AttentionKind | None
    shifted: bool = False  # whether the row before a position holds its logits
    grid: BlockGrid = "prompt-block"
    block_size: int | None = None  # that it was trained with, under block attention
    canvas: int | None = None  # the one reply length that it was trained on, if there was only one
    infills: bool = False  # a masked language model: it fills the masks in its prompt, and has no cache
