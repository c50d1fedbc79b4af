"""Tiny random checkpoints, for checking a method in seconds and with no download."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END_ID = 256
_SHAPE = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,  # large enough for the context to matter, and for some tokens to be far likelier
    "bos_token_id": None,
    "eos_token_id": END_ID,
    "pad_token_id": None,
}
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def tiny_checkpoint(
    folder: Path,
    family: str = "llama",
    seed: int = 0,
    blur: float = 0,
    dtype: torch.dtype = torch.float32,
    **shape: Any,
) -> str:
    """Writes a model with a token for each byte. `blur` perturbs its weights, to make a draft model of the original."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_SHAPE | shape))
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norm weights and biases start as constants, which would hide their misuse
                parameter += 0.1 * torch.randn_like(parameter)
            parameter *= 1 + blur * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({character: id for id, character in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<end>", chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)
    return str(folder)


def tiny_denoiser(folder: Path, attention: str, **shape: Any) -> str:
    """Writes a tiny checkpoint that has a mask token and is marked as a denoiser."""
    denoiser = {"version": 1, "mask_id": END_ID + 1, "attention": attention, "block_size": 8}
    shape = {"vocab_size": END_ID + 2, "max_position_embeddings": 8192} | shape
    return tiny_checkpoint(folder, outrider_denoiser=denoiser, **shape)
