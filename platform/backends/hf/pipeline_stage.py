"""Cuts a transformers model down to a pipeline stage.

The model's own forward method still runs, since only it knows the masks and the positions. The layers before the
stage pass their input through, the embeddings are zeros, and hooks feed the first layer and leave after the last.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from outrider.platform.backends.hf.hooked_module import HIDDEN, LOGITS, HookedModule, HookedOutput
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.core.errors import InputError, first_line
from outrider.platform.core.segments import OutputSpec

_INSEPARABLE = {
    "num_kv_shared_layers": "its layers share keys and values",
    "hidden_size_per_layer_input": "each of its layers has an input of its own",
}
_PROMPT, _STEP = [0, 1, 2], [3, 4]


def check_separable(checkpoint: Checkpoint) -> None:
    """Refuses a model whose config shows that it cannot be split into stages. It reads no weights."""
    for setting, reason in _INSEPARABLE.items():
        if getattr(checkpoint.config.get_text_config(), setting, None):
            raise _refusal(checkpoint, reason)


def cut_to_stage(module: HookedModule, layers: range, checkpoint: Checkpoint) -> None:
    """Drops all but `layers`, and checks on a few tokens that they compute what they did in the whole model."""
    if not module.blocks:
        raise _refusal(checkpoint, "it has no single list of layers")
    try:
        whole = _probe(module, OutputSpec(aux_hidden_layers=[layers.start, layers.stop]), (None, None))
        inputs = [result.states[layers.start] if layers.start else None for result in whole]
        _drop_layers(module, layers)
        _drop_unused_weights(module, inputs[0])
        stage = _probe(module, OutputSpec(), inputs)
    except Exception as error:  # whatever an architecture raises when its layers are taken apart
        raise _refusal(checkpoint, f"its layers do not run apart ({first_line(error)})") from None
    before, after = (LOGITS, LOGITS) if layers.stop == module.num_layers else (layers.stop, HIDDEN)
    if len(whole[0].kv) != 2 * module.num_layers or not all(
        torch.allclose(one.states[before].float(), other.states[after].float(), rtol=1e-4, atol=1e-5)
        for one, other in zip(whole, stage, strict=True)
    ):
        raise _refusal(checkpoint, "its layers exchange more than a hidden state")


def _probe(
    module: HookedModule, spec: OutputSpec, inputs: Sequence[Tensor | None]
) -> tuple[HookedOutput, HookedOutput]:
    first = module(_PROMPT, (), spec, inputs[0])
    return first, module(_STEP, first.kv, spec, inputs[1])


def _drop_layers(module: HookedModule, layers: range) -> None:
    outputs: list[Any] = []
    with module.blocks[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
        module(_PROMPT)
    extras = None if torch.is_tensor(outputs[0]) else (None,) * (len(outputs[0]) - 1)
    for index, block in enumerate(module.blocks):
        if index not in layers:  # emptied and not replaced, since the model's loop may read its settings
            for name, _ in list(block.named_children()):
                delattr(block, name)
            block.forward = partial(_pass_through, extras)
    module.layers = layers


def _pass_through(extras: tuple[None, ...] | None, hidden: Tensor, *_: object, **__: object) -> Any:
    return hidden if extras is None else (hidden, *extras)


def _drop_unused_weights(module: HookedModule, inputs: Tensor | None) -> None:
    """Drops the embeddings or the head if a pass of the stage does not use them, whatever their names and ties."""
    own = nn.ModuleList(module.blocks[layer] for layer in module.layers)
    tracker = _WeightUseTracker()
    with tracker, own[0].register_forward_pre_hook(lambda *_: None if inputs is None else tracker.used.clear()):
        module(_PROMPT, inputs=inputs)
    kept = tracker.used | set(own.parameters())  # a short pass leaves some experts idle
    for weight in set(module.model.parameters()) - kept:
        weight.data = weight.new_zeros(()).expand(weight.shape)


class _WeightUseTracker(TorchFunctionMode):
    """Records each weight that is passed to a torch function."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[nn.Parameter] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self.used.update(value for value in (*args, *kwargs.values()) if isinstance(value, nn.Parameter))
        return function(*args, **kwargs)


def _refusal(checkpoint: Checkpoint, reason: str) -> InputError:
    return InputError(
        f"{checkpoint.name} ({checkpoint.config.model_type}) cannot be split into stages: {reason}. Run it whole."
    )
