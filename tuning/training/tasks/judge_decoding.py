"""Judge decoding's classifier. It is model-labelled: no person and no reference says which tokens are harmless.

Wherever the draft model's guess differs from the target's text, the target reads the guess and then that text's next
few tokens. The guess is harmless if those, with it, are not much less likely than they were with the target's token.
"""

from dataclasses import dataclass

from torch import Tensor

from outrider.pipelines.methods.speculative.acceptance.judge_decoding import NAME
from outrider.platform.config import DecoderConfig
from outrider.platform.core.segments import OutputSpec, SamplingMetadata
from outrider.platform.sampling.sampler import force_token
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingText
from outrider.tuning.training.feature_task import TaskSpec
from outrider.tuning.training.registry import register_task
from outrider.tuning.training.token_classifier import (
    ClassifierModule,
    ClassifierOptions,
    Substitution,
    TeacherForcedModel,
)


@dataclass(frozen=True)
class Options(ClassifierOptions):
    horizon: int = option(4, "Tokens after a guess by which it is judged", low=1, high=64)
    tolerance: float = option(4.0, "The most log-probability that a harmless guess costs, in nats", low=0)


class JudgeClassifierModule(ClassifierModule):
    def __init__(self, options: Options, config: DecoderConfig) -> None:
        expert = TeacherForcedModel(config, "target")
        super().__init__(NAME, options, config, expert.checkpoint, blocks=0)
        self._options, self._expert, self._draft = options, expert, TeacherForcedModel(config, "draft")

    def label(self, text: TrainingText) -> list[tuple[Tensor, bool]]:
        reply, horizon = text.reply, self._options.horizon
        guesses = [
            guess for guess, _ in self._draft.read(text, [SamplingMetadata()] * len(reply), self._target.vocab_size)
        ]
        own = [logprob for _, logprob in self._expert.read(text, [force_token(token) for token in reply])]
        branches = []
        for place in range(min(len(guesses), len(own) - 1)):
            if guesses[place] != reply[place]:  # it starts a token early, at the row that scores the guess
                tokens = [text.tokens[text.prompt_length + place - 1], guesses[place]]
                tokens += reply[place + 1 : min(place + 1 + horizon, len(own))]
                want = OutputSpec(
                    range(len(tokens) - 1),
                    [force_token(token) for token in tokens[1:]],
                    num_logprobs=1,
                    hidden_states=True,
                )
                branches.append(Substitution(place - 1, tokens[:-1], want))
        lessons = []
        for (before, fed, _), readout in zip(branches, self._expert.substitute(text, branches), strict=True):
            assert readout.hidden_states is not None
            cost = sum(own[before + 1 : before + 1 + len(fed)]) - sum(readout.logprobs)
            lessons.append((readout.hidden_states[1], cost <= self._options.tolerance))
        return lessons


register_task(
    TaskSpec(
        name=NAME,
        aliases=("judge",),
        summary="The classifier that keeps harmless draft tokens in judge decoding. The target labels them itself",
        options=Options,
        needs_draft=True,
        aux_hidden_layers=lambda options, target: (),
        build_module=lambda options, config, corpus: JudgeClassifierModule(options, config),
    )
)
