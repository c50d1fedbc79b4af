"""A causal model, taught to fill blocks. It keeps its shift and an absolute grid, the nearest to what it knows."""

import random
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from outrider.platform.backends.hf.hooked_module import load_module
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.models.diffusion.spec import DenoiserSpec
from outrider.tuning.training.data import TrainingText
from outrider.tuning.training.tasks.denoiser.model_files import denoiser_config_entry
from outrider.tuning.training.tasks.denoiser.options import ConversionOptions
from outrider.tuning.training.tasks.denoiser.packing import NoisedText, packed_logits
from outrider.tuning.training.tasks.denoiser.task import DenoiserTask, noise_level

MASK = "<|mask|>"


class ConversionTask(DenoiserTask):
    def __init__(self, options: ConversionOptions, source: Checkpoint, texts: Sequence[TrainingText]) -> None:
        self._source, self._size = source, options.block_size
        held_out = max(1, min(options.held_out, len(texts) // 5))
        self._held_out, self._texts = texts[:held_out], texts[held_out:]
        self._tokenizer = deepcopy(source.hf_tokenizer)  # it gains a mask token
        self.network = load_module(AutoModelForCausalLM, source, torch.float32)
        self._mask_id = self._add_mask()
        denoising = DenoiserSpec(
            mask_id=self._mask_id, attention="block", shifted=True, grid="absolute", block_size=self._size
        )
        self.network.config.update(denoiser_config_entry(denoising))

    def sample_example(self, rng: random.Random) -> tuple[NoisedText, Tensor]:
        return self._noised(rng.choice(self._texts), rng)

    def score(self) -> dict[str, float]:
        """Accuracy is of one guess at each masked token, under the same noise every time."""
        rng, loss, right, count = random.Random(0), 0.0, 0, 0
        for canvas, targets in (self._noised(text, rng) for text in self._held_out):
            logits = packed_logits(self.network, [canvas]).cpu()
            loss += float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
            right += int((logits.argmax(-1) == targets).sum())
            count += len(targets)
        return {"loss": loss / count, "accuracy": right / count}

    def export(self, out: Path) -> None:
        self.network.to(self._source.dtype).save_pretrained(out)
        self._tokenizer.save_pretrained(out)

    @torch.no_grad()
    def _add_mask(self) -> int:
        """Its rows start as the mean of the others, which stands for no token and is never the likeliest."""
        self._tokenizer.add_special_tokens({"mask_token": MASK})
        mask_id: int = self._tokenizer.mask_token_id
        if mask_id >= self._source.vocab_size:
            self.network.resize_token_embeddings(mask_id + 1, mean_resizing=False)
        for table in (self.network.get_input_embeddings().weight, self.network.get_output_embeddings().weight):
            table[mask_id] = table[:mask_id].mean(0)
        return mask_id

    def _noised(self, text: TrainingText, rng: random.Random) -> tuple[NoisedText, Tensor]:
        """The clean text, and then a noisy copy of each block of the reply, which sees the clean blocks before it."""
        size, clean = self._size, list(text.tokens)
        if clean[-1] in self._source.eos_token_ids or clean[-1] == self._tokenizer.eos_token_id:
            clean += clean[-1:] * (-len(clean) % size)
        first = text.prompt_length // size * size
        noisy, masked = clean[first:], []
        for start in range(first, len(clean), size):
            block, level = range(max(start, text.prompt_length), min(start + size, len(clean))), noise_level(rng)
            surely = rng.choice(block)
            masked += [place for place in block if place == surely or rng.random() < level]
        for place in masked:
            noisy[place - first] = self._mask_id

        positions = np.r_[: len(clean), first : len(clean)]
        blocks, is_clean = positions // size, np.arange(len(positions)) < len(clean)
        sees = np.where(blocks[:, None] == blocks, is_clean[:, None] == is_clean, (blocks[:, None] > blocks) & is_clean)
        # A position is read from the row before it. For the first of a block, that row is in a finished block.
        rows = [place - 1 + (len(noisy) if place % size else 0) for place in masked]
        return NoisedText(clean + noisy, positions.tolist(), sees, rows), torch.tensor(
            [clean[place] for place in masked]
        )
