"""The files of a denoiser of the list tasks, trained or an oracle: its config, its tokenizer and its test prompts."""

import json
import random
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from outrider.platform import tasks
from outrider.platform.core.files import write_atomically
from outrider.platform.models.diffusion.families import DENOISER_FORMAT_VERSION, DENOISER_KEY
from outrider.platform.models.diffusion.spec import DenoiserSpec


def denoiser_config_entry(spec: DenoiserSpec) -> dict[str, Any]:
    """The entry of config.json that marks a stock checkpoint as a denoiser."""
    stated = {name: value for name, value in asdict(spec).items() if name != "infills" and value is not None}
    return {DENOISER_KEY: {"version": DENOISER_FORMAT_VERSION} | stated}


CANVAS = 16
_SIZES = (4, 12)  # the least and the most items in a list
_PROMPTS = 200
_HELD_OUT = 16  # one prompt in this many


def sample_prompt(task: str, rng: random.Random, held_out: bool) -> str:
    """A prompt's hash decides whether it is held out, so no seed or number of steps can train on a held-out prompt."""
    size = rng.randint(*_SIZES)
    while True:
        prompt = tasks.make_prompt(task, rng, size)
        if is_held_out(prompt) == held_out:
            return prompt


def is_held_out(prompt: str) -> bool:
    return zlib.crc32(prompt.encode()) % _HELD_OUT == 0


def held_out_prompts(names: Sequence[str]) -> list[str]:
    """The same prompts for every run, with an equal share for each task."""
    rng = random.Random(0)
    return [sample_prompt(task, rng, held_out=True) for _ in range(_PROMPTS // len(names)) for task in names]


def task_config(layers: int, width: int, block_size: int, canvas: int) -> LlamaConfig:
    spec = DenoiserSpec(mask_id=tasks.IDS[tasks.MASK], attention="full", block_size=block_size, canvas=canvas)
    settings: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": len(tasks.SYMBOLS),
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},  # so that most pairs turn within one text
        "bos_token_id": None,
        "eos_token_id": tasks.IDS[tasks.END],
    }
    return LlamaConfig(**settings | denoiser_config_entry(spec))


def write_tokenizer(folder: Path) -> None:
    words = Tokenizer(models.WordLevel(tasks.IDS, tasks.UNKNOWN))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": tasks.END, "mask_token": tasks.MASK, "unk_token": tasks.UNKNOWN}
    PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


def write_prompts(folder: Path, prompts: Sequence[str], canvas: int) -> None:
    lines = []
    for id, prompt in enumerate(prompts):
        row = {"id": id, "category": prompt.split()[0], "prompt": prompt, "max_tokens": canvas, "scorer": "task"}
        if isinstance(answers := tasks.answers_to(prompt), tasks.ListedAnswers) and len(answers.outputs) == 1:
            row["reference"] = " ".join(answers.outputs[0])
        lines.append(json.dumps(row) + "\n")
    write_atomically(folder / "prompts.jsonl", "".join(lines))
