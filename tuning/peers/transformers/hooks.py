"""What `generate` does not offer, added around a model's forward pass."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import Cache, PreTrainedModel


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@contextmanager
def timed_passes(model: torch.nn.Module, device: torch.device) -> Iterator[list[float]]:
    """Yield a list that gains the seconds of each forward pass."""
    starts: list[float] = []
    seconds: list[float] = []
    with (
        model.register_forward_pre_hook(lambda *_: starts.append(clock(device))),
        model.register_forward_hook(lambda *_: seconds.append(clock(device) - starts.pop())),
    ):
        yield seconds


def skip_cached_rows(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A pre-hook. Assisted decoding feeds its whole input to the first pass, even over a filled cache."""
    if cached := kwargs["cache"].get_seq_length() - int(kwargs["position_ids"][0, 0]):
        kwargs = kwargs | {name: kwargs[name][:, cached:] for name in ("input_ids", "position_ids")}
    return args, kwargs


def cast_cache(cache: Cache, dtype: torch.dtype) -> None:
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)


def delegate_prefill(assistant: PreTrainedModel, twin: PreTrainedModel) -> None:
    """Have `twin`, the same weights in another dtype, read prompts: an assistant cannot be handed a cache."""
    own_forward = assistant.forward

    @functools.wraps(own_forward)  # `generate` reads the signature
    def forward(**inputs: Any) -> Any:
        if inputs["cache"].get_seq_length():
            return own_forward(**inputs)
        output = twin(**inputs)
        cast_cache(output.cache, assistant.dtype)
        return output

    assistant.forward = forward
