"""The small denoiser, which learns the tasks from fresh prompts under both full and block attention."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from transformers import LlamaForCausalLM

from outrider.platform.core.errors import InputError, unknown_name_error
from outrider.platform.core.segments import block_mask
from outrider.platform.sampling.sampler import derive_key
from outrider.platform.settings.schema import option
from outrider.platform.tasks import END, IDS, MASK, SYMBOLS, TASKS, answers_to, solves
from outrider.tuning.training.tasks.denoiser import model_files
from outrider.tuning.training.tasks.denoiser.model_files import CANVAS
from outrider.tuning.training.tasks.denoiser.task import DenoiserOptions, DenoiserTask, NoisedText, packed_logits

SCORED = ("copy", "reverse", "sort", "shuffle")


@dataclass(frozen=True)
class ScratchOptions(DenoiserOptions):
    """The options for training a denoiser from scratch."""

    tasks: Sequence[str] = option(
        ("copy", "reverse", "reverse", "sort", "sort", "shuffle", "shuffle", "shuffle", "replace-random"),
        "The tasks to sample evenly from. A task that is named twice gets twice the share",
    )
    layers: int = option(4, "Decoder layers", low=1, high=64)
    width: int = option(128, "The hidden size; a multiple of 8", low=8, high=4096)
    block_share: float = option(0.5, "The share of texts under block attention, not full attention", low=0, high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.tasks:
            raise InputError("tasks is empty. Name at least one, as in tasks=[copy,sort].")
        for task in self.tasks:
            if task not in TASKS:
                raise unknown_name_error("task", task, TASKS)
        if self.width % 8:
            raise InputError(f"width must be a multiple of 8, for four heads of even size, not {self.width}.")


class ScratchTask(DenoiserTask):
    """Trains a small Llama from random weights, on fresh prompts of the list tasks."""

    options: ScratchOptions

    def __init__(self, options: ScratchOptions, seed: int = 0, device: str = "cpu") -> None:
        torch.manual_seed(derive_key(seed, 0))
        model = LlamaForCausalLM(model_files.task_config(options.layers, options.width, options.block_size, CANVAS))
        # Small embeddings would be swamped by the first updates of the layers.
        torch.nn.init.normal_(model.model.embed_tokens.weight, std=0.5)
        super().__init__(model, options, seed, device)
        self._held_out = model_files.held_out_prompts([task for task in SCORED if task in options.tasks] or SCORED)

    def sample_example(self, rng: random.Random) -> tuple[NoisedText, Tensor]:
        """The labels are exact marginals, which gives the usual loss, without the noise of one sampled answer."""
        prompt = model_files.sample_prompt(rng.choice(self.options.tasks), rng, held_out=False)
        answers = answers_to(prompt)
        assert answers is not None
        words = (*answers.sample(rng), *[END] * CANVAS)
        blocked = rng.random() < self.options.block_share
        size = self.options.block_size if blocked else CANVAS
        blocks = [range(start, min(start + size, CANVAS)) for start in range(0, CANVAS, size)]
        clean = rng.choice((0, rng.randrange(min(answers.length // size + 1, len(blocks)))))

        known: dict[int, str] = {}
        labels, level = np.zeros((CANVAS, len(SYMBOLS)), np.float32), 0.0
        for number, block in enumerate(blocks):
            if number >= clean:  # noise rises from block to block, as it does when several are open
                level = max(level, self.sample_noise_level(rng))
            always_masked = rng.choice(block) if level else None
            unmasked = [position for position in block if position != always_masked and rng.random() >= level]
            known |= {position: words[position] for position in unmasked}
            marginals = answers.marginals(known, CANVAS)  # before later blocks are known, since it cannot see them
            assert marginals is not None
            for position in block:
                for word, share in marginals[position].items():
                    labels[position, IDS[word]] = share
        canvas = _noised_text(prompt, known, [0, *(block.stop for block in blocks)] if blocked else [CANVAS])
        return canvas, torch.from_numpy(labels[_masked_positions(known)])

    def evaluate(self) -> dict[str, float]:
        """The share of each task that greedy decoding solves, with full attention and the likeliest token first."""
        replies: list[dict[int, str]] = [{} for _ in self._held_out]
        for _ in range(CANVAS):
            texts = [_noised_text(*pair, [CANVAS]) for pair in zip(self._held_out, replies, strict=True)]
            probs, tokens = packed_logits(self.module, texts).softmax(-1).unflatten(0, (len(replies), -1)).max(-1)
            for known, row, proposed in zip(replies, probs.argmax(1).tolist(), tokens.tolist(), strict=True):
                known[_masked_positions(known)[row]] = SYMBOLS[proposed[row]]
        solved: dict[str, list[bool]] = {}
        for prompt, known in zip(self._held_out, replies, strict=True):
            reply = " ".join(known[position] for position in range(CANVAS)).partition(END)[0]
            solved.setdefault(prompt.split()[0], []).append(solves(prompt, reply))
        return {task: fmean(results) for task, results in solved.items()}

    def save_model(self, out: Path) -> None:
        self.module.save_pretrained(out)
        model_files.write_tokenizer(out)
        model_files.write_prompts(out, self._held_out, CANVAS)


def _masked_positions(known: Mapping[int, str]) -> list[int]:
    return [position for position in range(CANVAS) if position not in known]


def _noised_text(prompt: str, known: Mapping[int, str], ends: Sequence[int]) -> NoisedText:
    """`ends` has the end of each block, counted from the end of the prompt."""
    words = [*prompt.split(), *(known.get(position, MASK) for position in range(CANVAS))]
    start = len(words) - CANVAS
    rows = [start + position for position in _masked_positions(known)]
    return NoisedText([IDS[word] for word in words], range(len(words)), block_mask([start + end for end in ends]), rows)
