"""One pass of a stock transformers decoder over texts of any lengths, each under its own attention mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from outrider.platform.core.segments import Mask


@dataclass(frozen=True)
class NoisedText:
    """A text in which some tokens are masked, as the input of a pass."""

    tokens: Sequence[int]
    positions: Sequence[int]
    attention_mask: Mask
    rows: Sequence[int]  # whose logits are wanted


def packed_logits(model: PreTrainedModel, texts: Sequence[NoisedText]) -> Tensor:
    """Returns the logits of each text's `rows`, in order. The LM head runs on no other rows."""
    places, height, width = _pack([len(text.tokens) for text in texts])
    tokens, positions = torch.zeros(2, height, width, dtype=torch.long).numpy()
    attention_mask, wanted = torch.eye(width, dtype=torch.bool).repeat(height, 1, 1, 1).numpy(), []
    for text, (line, start) in zip(texts, places, strict=True):
        span = slice(start, start + len(text.tokens))
        tokens[line, span], positions[line, span] = text.tokens, text.positions
        attention_mask[line, 0, span, span] = text.attention_mask
        wanted += [line * width + start + row for row in text.rows]
    ids, position_ids, mask = (
        torch.as_tensor(each, device=model.device) for each in (tokens, positions, attention_mask)
    )
    bias = torch.where(mask, 0.0, -torch.inf)
    hidden = model.base_model(ids, attention_mask=bias, position_ids=position_ids, use_cache=False).last_hidden_state
    return model.get_output_embeddings()(hidden.flatten(0, 1)[wanted])


def _pack(lengths: Sequence[int]) -> tuple[list[tuple[int, int]], int, int]:
    """Each text's line and start, and the shape that holds them. The longest go first, each to the emptiest line."""
    filled = [0] * max(1, len(lengths) // 2)  # a long and a short text to a line leave little padding
    places = [(0, 0)] * len(lengths)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        line = filled.index(min(filled))
        places[index] = line, filled[line]
        filled[line] += lengths[index]
    return places, len(filled), max(filled)
