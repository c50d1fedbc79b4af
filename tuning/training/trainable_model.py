"""Loads a checkpoint of any format as a transformers model that can be trained and then saved by itself."""

import copy
import zlib
from typing import Any

import torch
from torch import nn

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.models.lora import linear_modules


def load_trainable_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Quantised weights are dequantised, and a checkpoint that is a LoRA adapter is merged into its base."""
    from transformers import AutoModelForCausalLM  # transformers' model code takes seconds to import

    from outrider.platform.backends.hf.hooked_module import load_module

    model, adapter = load_module(AutoModelForCausalLM, checkpoint, dtype), checkpoint.adapters[0]
    for name, (module, _) in linear_modules(model).items() if adapter else ():
        if adapter and adapter.factors(name):
            stored: Any = module.weight
            is_transposed = not isinstance(module, nn.Linear)  # as in GPT-2
            merged = adapter.merge(f"{name}.weight", stored.detach().T if is_transposed else stored.detach())
            module.weight = nn.Parameter((merged.T if is_transposed else merged).to(dtype).contiguous())
            if module is model.get_output_embeddings():
                model.config.tie_word_embeddings = False
    return model


def export_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type in which the model is saved again. A GGUF file's norms are float32, which says nothing of the rest."""
    return torch.bfloat16 if checkpoint.quantized_types and checkpoint.dtype == torch.float32 else checkpoint.dtype


@torch.no_grad()
def rounded_copy(model: nn.Module, dtype: torch.dtype) -> Any:
    """A copy of a float32 model in `dtype`, on the CPU. Rounding to bfloat16 is stochastic.

    A short training moves most weights by less than half a bfloat16 step, which rounding to nearest would undo. The
    weights give the seed, since the errors of successive trainings would add up under one seed.
    """
    rounded = copy.deepcopy(model).cpu()
    seed = zlib.crc32(next(rounded.parameters()).detach().contiguous().numpy().data)
    generator = torch.Generator().manual_seed(seed)
    for weight in rounded.parameters() if dtype == torch.bfloat16 else ():
        bits = weight.view(torch.int32)  # bfloat16 is the upper half
        bits += torch.randint(1 << 16, bits.shape, generator=generator, dtype=torch.int32)
        bits &= -1 << 16
    return rounded.to(dtype)
