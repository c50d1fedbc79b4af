"""The fit, as a run of the trainer that the other kinds use."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import torch

from outrider.platform.config import DecoderConfig
from outrider.platform.errors import InputError
from outrider.platform.models.checkpoint import Checkpoint
from outrider.platform.models.decoder import has_sliding_window, is_native
from outrider.platform.schema import option
from outrider.tuning.prm.learner import RewardLearner, auc
from outrider.tuning.prm.lessons import Backbone, Lesson
from outrider.tuning.training.corpus import Corpus
from outrider.tuning.training.example import Text
from outrider.tuning.training.kind import Kind, Learner, TrainingOptions
from outrider.tuning.training.run import Run

_SAMPLE = 1024  # trees, to which the head is first fitted alone


@dataclass(frozen=True)
class Options(TrainingOptions):
    solutions: int = option(4, "Sampled for each problem", low=1, high=1024)
    rollouts: int = option(3, "Replies that go on from each of their steps", low=1, high=1024)
    separator: str = option("\n\n", "The text between a reply's steps")
    depth: int | None = option(None, "The backbone's first layers that are kept; by default three fifths", low=1)
    layers: int = option(4, "The last of those, which are trained with the head", low=0)
    batch: int = option(4, "Trees of replies in a step", low=1)
    learning_rate: float = option(1.5e-4, "At its peak, from which it falls in a line to zero", low=0, high=10)
    held_out: int = option(64, "Problems that are scored and not trained on; at most a fifth of them all", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.separator:
            raise InputError('separator cannot be empty. For a line break, give separator="\\n", with the quotes.')

    def trained(self, backbone: Checkpoint) -> range:
        depth = self.depth or math.ceil(backbone.layers * 3 / 5)
        return range(max(0, depth - self.layers), depth)


@dataclass(frozen=True)
class RewardRun(Run):
    """Its decoder's model is the backbone, and its texts are lessons, in order of their problems' keys."""

    texts: list[Lesson]  # type: ignore[assignment]

    @cached_property
    def held_out(self) -> list[Text]:
        """Whole problems, since the trees of one have steps in common."""
        problems = sorted({lesson.problem for lesson in self.texts})
        last = problems[max(1, min(self.options.held_out, len(problems) // 5)) - 1]
        return [lesson for lesson in self.texts if lesson.problem <= last]

    def corpus(self) -> Corpus:
        return replace(super().corpus(), teacher=Backbone(self.decoder, self.taps))

    @torch.no_grad()
    def held_out_auc(self, learner: Learner) -> float | None:
        corpus, lessons = self.corpus(), self.texts[: len(self.held_out)]
        logits = torch.cat([learner.eval()(corpus.example(lesson)).cpu() for lesson in lessons])
        return auc(logits, torch.tensor([label for lesson in lessons for label in lesson.labels]))


def _taps(options: Options, backbone: Checkpoint) -> tuple[int, ...]:
    if backbone.denoising or not is_native(backbone.config) or has_sliding_window(backbone.config):
        raise InputError(
            f"{backbone.name} cannot be a reward model's backbone. "
            "Name a causal Llama, Mistral, Qwen2 or Qwen3 model that has no sliding window with --draft."
        )
    if backbone.stock_tokenizer is None:
        raise InputError(f"{backbone.name} has no tokenizer files, and a reward model reads text. Add them.")
    if (options.depth or 0) > backbone.layers:
        raise InputError(f"depth is {options.depth}, and {backbone.name} has {backbone.layers} layers. Lower it.")
    return (options.trained(backbone).start,)


def _learner(options: Options, config: DecoderConfig, corpus: Corpus) -> Learner:
    backbone = Checkpoint(config.model_source)
    return RewardLearner(backbone, options.trained(backbone), options.separator, islice(corpus, _SAMPLE))


KIND = Kind(name="prm", summary="A process reward model.", options=Options, taps=_taps, learner=_learner)
