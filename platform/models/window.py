"""A model's window: the most tokens that a prompt and its reply may have together."""

from typing import Any

from outrider.platform.errors import InputError
from outrider.platform.models.source import ModelSource

_UNLIMITED = 1 << 20  # the window of a model that states none


def model_window(source: ModelSource, config: Any, first_position: int = 0) -> int:
    """The window that transformers' text `config` implies, or the source's `max_model_len`, which may be no larger."""
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not stated:
        return source.max_model_len or _UNLIMITED
    rope = getattr(config, "rope_parameters", None) or {}
    own = _scaled_window(stated, rope, config.model_type) - first_position
    if source.max_model_len and source.max_model_len > own:
        raise InputError(
            f"max_model_len is {source.max_model_len:,}, and the window of {source.name} holds only {own:,} tokens. "
            "Lower max_model_len, or widen the window with RoPE scaling in the model's config.json."
        )
    return source.max_model_len or own


def _scaled_window(stated: int, rope: dict[str, Any], model_type: str) -> int:
    """As vLLM derives it. Llama 3's and Gemma 3's configs state a window that is already scaled."""
    factor = rope.get("factor")
    if not isinstance(factor, int | float) or factor < 1 or "gemma3" in model_type:
        return stated
    if rope.get("rope_type") == "yarn":
        return int((rope.get("original_max_position_embeddings") or stated) * factor)
    return int(stated * factor) if rope.get("rope_type") == "linear" else stated
