"""Helpers for the diffusion tests: uncached reference loops, and hand-made canvases, parts and proposals."""

import math
from functools import cache

import numpy as np
import pytest
import torch

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.diffusion.canvas import Canvas, CanvasGeometry, Proposals
from outrider.pipelines.diffusion.parts import PARTS
from outrider.pipelines.registry.method import all_methods
from outrider.pipelines.workers.executor import ExecutorOverrides
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.segments import OutputSpec, Segment
from outrider.tuning.replay.simulation import SimulatedPlacement
from tests.support.decoders import UNQUANTISED, decoder, run, worker_of
from tests.support.denoisers import MASK_ID, family_denoiser

A, B, END, NEWLINE = 64, 65, 256, 198  # in the tiny models' vocabulary
PROMPTS = [[5, 9, MASK_ID, 200, 31, 7], [7], list(range(40, 51))]
FAMILIES = ["llada", "dream", "sdar", "fast-dllm-v2"]  # full or block attention, each without and with the shift
LOW_THRESHOLD = {"block_size": 4, "threshold": 0.08}  # at which a random model commits several tokens in some rounds


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def make(family="llada", **shape):
        if family == "fast-dllm-v2":
            shape |= {"mask_token_id": MASK_ID}
        return family_denoiser(tmp_path_factory.mktemp("denoiser"), family, **shape)

    return make


def decoded_tokens(name, method, options, **sampling):
    return [output.token_ids for output in run(decoder(method, name, options=options), PROMPTS, **sampling)]


class ReferenceDenoiser:
    """A whole-canvas pass with nothing cached, under the block size 4."""

    def __init__(self, name, prompt, count=24):
        made = decoder("plain", name, options={"block_size": 4})
        self.model, self.spec, self.start = worker_of(made).model, made.checkpoint.denoiser_spec, len(prompt)
        self.blocked = self.spec.attention == "block"
        self.origin = 0 if self.blocked else self.start
        self.count, length = count, self.start + count
        self.canvas = [*prompt, *[None] * (count + (-length % 4 if self.blocked else 0))]

    def block(self, position):
        return (position - self.origin) // 4

    def masks(self, canvas, blocks):
        return [at for at, token in enumerate(canvas) if token is None and self.block(at) in blocks]

    def probs(self, canvas):
        """[positions, vocabulary]"""
        rows = np.arange(len(canvas), dtype=np.int32)
        mask = self.block(rows)[None] <= self.block(rows)[:, None] if self.blocked else rows[:, None] + rows >= 0
        ids = [MASK_ID if token is None else token for token in canvas]
        logits = self.model.run([Segment(ids, rows, rows, rows[:0], OutputSpec(rows.tolist(), logits=True), mask)])[
            0
        ].logits
        p = logits.double().index_fill(1, torch.tensor([MASK_ID]), -math.inf).softmax(1)
        return p.roll(int(self.spec.shifted), 0)

    def look(self, canvas, blocks):
        """(token, probability) for each mask of the blocks."""
        p = self.probs(canvas)
        return {at: (int(p[at].argmax()), float(p[at].max())) for at in self.masks(canvas, blocks)}

    def lopa(self, threshold, branches):
        canvas = self.canvas
        while None in canvas:
            block = [self.block(canvas.index(None))]
            seen = self.look(canvas, block)
            ranked = sorted(seen, key=lambda at: -seen[at][1])
            confident = [at for at in ranked if seen[at][1] >= threshold] or ranked[:1]
            extras = [[at] for at in ranked if at not in confident][: branches - 1]
            forks = [
                [seen[at][0] if at in confident + extra else t for at, t in enumerate(canvas)]
                for extra in [*extras, []]
            ]
            canvas = max(forks, key=lambda fork: np.mean([p for _, p in self.look(fork, block).values()] or [1]))
        return canvas[self.start :][: self.count]

    def d2f(self, threshold, add, act):
        canvas, last = self.canvas, self.block(self.start) - 1

        def filled(block):
            own = [token is not None for at, token in enumerate(canvas) if self.block(at) == block and at >= self.start]
            return np.mean(own or [1])

        while None in canvas:
            first = self.block(canvas.index(None))
            if last < first or (filled(last) >= add and last < self.block(len(canvas) - 1) and last - first < 3):
                last += 1
            seen, chosen = self.look(canvas, range(first, last + 1)), []
            for block in range(first, last + 1):
                own = sorted(self.masks(canvas, [block]), key=lambda at: -seen[at][1])
                chosen += [at for at in own if seen[at][1] >= threshold] or own[: int(filled(block - 1) >= act)]
            canvas = [seen[at][0] if at in chosen else token for at, token in enumerate(canvas)]
        return canvas[self.start :][: self.count]


def on_devices(name, method, options, devices, draft=None, **overrides):
    clock = SimulatedPlacement()
    config = DecoderConfig(name, method, draft, options, "ray", devices, quantization=UNQUANTISED, threads=1)
    return Decoder(config, ExecutorOverrides(placement=lambda: clock, **overrides)), clock


def make_canvas(picture):
    """A prompt of two tokens, and then this reply: a and b are those tokens, and _ is a mask."""
    ids = np.array([7, 7, *({"a": A, "b": B, "_": MASK_ID}[each] for each in picture)], np.int32)
    return Canvas(ids, ids == MASK_ID, len(picture) - picture.count("_"))


def make_part(slot, name, length=16, attention="full", checkpoint=None, **options):
    """For such a canvas, with blocks of 4."""
    all_methods()  # importing a method's file registers the parts that it defines
    part = PARTS[slot][name](**options)
    part.load(checkpoint and Checkpoint(checkpoint))
    part.geometry = CanvasGeometry(2, 2 + length, 4, attention, "prompt-block", False, MASK_ID, frozenset({END}))
    part.begin()
    return part


def make_proposals(on, probabilities, ids=None):
    """For the first masks, each with a token of its own unless `ids` are given."""
    at = on.mask_positions(range(len(on)))[: len(probabilities)]
    return Proposals(at, np.array(ids or at), np.log(np.array(probabilities, np.float32))[:, None].repeat(4, 1))


def open_blocks(window):
    return [(block.start - 2, block.stop - 2) for block in window.blocks]


def computed_rows(blocks, cache, pictures):
    """For each round: the open block, the rows, and the end of the input."""
    for picture in pictures:
        window = blocks.advance(on := make_canvas(picture.ljust(16, "_")))
        rows = cache.plan_rows(on, window).rows
        yield *open_blocks(window), (rows.start - 2, rows.stop - 2), window.end - 2
