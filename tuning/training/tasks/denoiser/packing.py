"""One pass of a stock transformers decoder over texts of any lengths, each under its own attention mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from outrider.platform.core.segments import Mask


@dataclass(frozen=True)
class NoisedText:
    tokens: Sequence[int]
    positions: Sequence[int]
    attention_mask: Mask
    rows: Sequence[int]  # whose logits are wanted


def packed_logits(network: PreTrainedModel, canvases: Sequence[NoisedText]) -> Tensor:
    """Of the wanted rows, in order. The head runs on no others."""
    places, height, width = _pack([len(canvas.tokens) for canvas in canvases])
    tokens, positions = torch.zeros(2, height, width, dtype=torch.long).numpy()
    sees, wanted = torch.eye(width, dtype=torch.bool).repeat(height, 1, 1, 1).numpy(), []
    for canvas, (line, start) in zip(canvases, places, strict=True):
        span = slice(start, start + len(canvas.tokens))
        tokens[line, span], positions[line, span] = canvas.tokens, canvas.positions
        sees[line, 0, span, span] = canvas.attention_mask
        wanted += [line * width + start + row for row in canvas.rows]
    ids, position_ids, mask = (torch.as_tensor(each, device=network.device) for each in (tokens, positions, sees))
    bias = torch.where(mask, 0.0, -torch.inf)
    hidden = network.base_model(ids, attention_mask=bias, position_ids=position_ids, use_cache=False).last_hidden_state
    return network.get_output_embeddings()(hidden.flatten(0, 1)[wanted])


def _pack(lengths: Sequence[int]) -> tuple[list[tuple[int, int]], int, int]:
    """Each text's line and start, and the shape that holds them. The longest go first, each to the emptiest line."""
    filled = [0] * max(1, len(lengths) // 2)  # a long and a short text to a line leave little padding
    places = [(0, 0)] * len(lengths)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        line = filled.index(min(filled))
        places[index] = line, filled[line]
        filled[line] += lengths[index]
    return places, len(filled), max(filled)
