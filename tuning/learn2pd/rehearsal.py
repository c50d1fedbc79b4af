"""Decoding a known reply again, by committing just the proposals that agree with it. A filter learns to do the same."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from outrider.actors.handle import LocalHandle
from outrider.pipelines.actions import Role
from outrider.pipelines.diffusion.basics import Probability
from outrider.pipelines.diffusion.canvas import Canvas, Floats, Frame, Proposals
from outrider.pipelines.diffusion.parts import Parts, Redraw
from outrider.pipelines.diffusion.recipe import CanvasOptions, Recipe
from outrider.pipelines.diffusion.replicas import Replica
from outrider.pipelines.engine import Engine
from outrider.pipelines.methods.learn2pd import BlockReader
from outrider.pipelines.schedules.cast import Cast
from outrider.pipelines.schedules.denoise import Denoise
from outrider.pipelines.sequence import Request, Room
from outrider.pipelines.timeline import Timeline
from outrider.platform.clock import Clock
from outrider.platform.config import DecoderConfig
from outrider.platform.loading import load_model, plan_model
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.segments import Mask
from outrider.platform.tokenizer import Tokenizer


class Lesson(NamedTuple):
    """One round, with an entry for each position of its block."""

    features: Floats
    final: Mask  # whether the proposal was the reply's token
    asked: Mask  # whether there was a mask, inside the known reply


class Denoiser:
    """The engine over one model, under any recipe."""

    def __init__(self, config: DecoderConfig, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        model, timeline = load_model(checkpoint, plan_model(checkpoint, config, "target")), Timeline(False)
        replicas = [LocalHandle(Replica(model, timeline))]
        self._cast = Cast(Role(LocalHandle(model), "run"), (), checkpoint, config.prefill_chunk, timeline, replicas)
        self._room = Room(config.model_source, model.vocabulary, model.window, model.capacity)
        self._config, self._tokenizer = config, tokenizer

    def replies(self, recipe: Recipe, requests: Sequence[Request]) -> Iterator[tuple[int, list[int]]]:
        """Each as it ends, with its request's id."""
        schedule = Denoise(self._cast, recipe)
        engine = Engine(
            self._room, self._tokenizer, schedule, self._config.max_batch, self._config.prefill_chunk, Clock()
        )
        for request in requests:
            engine.submit(request)
        while engine.busy:
            for piece in engine.step():
                if piece.error:
                    raise piece.error
                if piece.output:
                    yield piece.request, piece.output.token_ids


class Rehearsal(Recipe):
    def __init__(self, options: CanvasOptions, checkpoint: Checkpoint, texts: Mapping[int, list[int]]) -> None:
        """`texts` has a prompt and its reply for each request's id."""
        super().__init__(options, checkpoint)
        self._texts, self.lessons = texts, dict[int, list[Lesson]]()

    def begin(self, request: Request, limit: int, window: int, end_ids: frozenset[int]) -> tuple[Canvas, Parts]:
        canvas, parts = super().begin(request, limit, window, end_ids)
        text, known = self._texts[request.id], np.full(len(canvas), -1, np.int32)
        known[: len(text)] = text
        prompter = _Prompter(known)
        recorder = _Recorder(prompter, lessons := list[Lesson]())
        self.lessons[request.id], recorder.geometry = lessons, parts.blocks.geometry  # afresh, if it was preempted
        recorder.begin()
        return canvas, replace(parts, confidence=prompter, commit=recorder)


class _Prompter(Probability):
    """Corrects every proposal, so that a round in which none was right still commits a token of the reply."""

    def __init__(self, known: np.ndarray) -> None:
        self._known = known

    def refine(self, canvas: Canvas, proposals: Proposals, frame: Frame, redraw: Redraw) -> Proposals:
        tokens = self._known[proposals.positions]
        self.right, self.asked = proposals.tokens == tokens, tokens >= 0
        return proposals._replace(tokens=np.where(self.asked, tokens, proposals.tokens))


@dataclass
class _Recorder(BlockReader):
    prompter: _Prompter
    lessons: list[Lesson]

    def __call__(self, canvas: Canvas, proposals: Proposals, confidence: Floats) -> Mask:
        block = self.geometry.block(int(proposals.positions[0]))
        flags = np.zeros((2, self.geometry.block_size), bool)
        flags[:, proposals.positions - block.start] = self.prompter.right, self.prompter.asked
        self.lessons.append(Lesson(self.features(block), *flags))
        return self.prompter.right
