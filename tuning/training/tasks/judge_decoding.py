"""Judge decoding's classifier. It is model-labelled: no person and no reference says which tokens are harmless.

Wherever the draft model's token differs from the target's text, the target reads the drafted token and then the text's
next few tokens. The drafted token is harmless if that run is not much less likely than the target's own was.
"""

from dataclasses import dataclass

from torch import Tensor

from outrider.platform.config import DecoderConfig
from outrider.platform.core.segments import OutputSpec
from outrider.platform.sampling.sampler import force_token
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingText
from outrider.tuning.training.feature_task import TaskSpec
from outrider.tuning.training.registry import register_task
from outrider.tuning.training.teacher_forcing import Substitution, TeacherForcedModel
from outrider.tuning.training.token_classifier import ClassifierModule, ClassifierOptions

NAME = "judge-decoding"


@dataclass(frozen=True)
class Options(ClassifierOptions):
    """The options of `outrider train judge-decoding`."""

    horizon: int = option(4, "How many following tokens a drafted token is judged by", low=1, high=64)
    tolerance: float = option(4.0, "The most log-probability that a harmless token may cost, in nats", low=0)


class JudgeClassifierModule(ClassifierModule):
    """A linear classifier on the target's hidden state at a drafted token that differs from the target's own."""

    def __init__(self, options: Options, config: DecoderConfig) -> None:
        target, draft = (TeacherForcedModel(config, role, substitutes=True) for role in ("target", "draft"))
        super().__init__(NAME, options, config, target.checkpoint, blocks=0)
        self._options, self._target_model, self._draft_model = options, target, draft

    def label(self, text: TrainingText) -> list[tuple[Tensor, bool]]:
        reply, horizon = text.reply, self._options.horizon
        drafted = self._draft_model.greedy_tokens(text, self._target.vocab_size)
        logprobs, substitutions = self._target_model.reply_logprobs(text), []
        for index in range(min(len(drafted), len(logprobs) - 1)):
            if drafted[index] != reply[index]:  # start one token early, at the row that scores the drafted token
                tokens = [text.tokens[text.prompt_length + index - 1], drafted[index]]
                tokens += reply[index + 1 : min(index + 1 + horizon, len(logprobs))]
                forced = [force_token(token) for token in tokens[1:]]
                spec = OutputSpec(range(len(forced)), forced, num_logprobs=1, hidden_states=True)
                substitutions.append(Substitution(index - 1, tokens[:-1], spec))
        labelled, readouts = [], self._target_model.substitute(text, substitutions)
        for (start, inputs, _), readout in zip(substitutions, readouts, strict=True):
            assert readout.hidden_states is not None
            cost = sum(logprobs[start + 1 : start + 1 + len(inputs)]) - sum(readout.logprobs)
            labelled.append((readout.hidden_states[1], cost <= self._options.tolerance))
        return labelled


register_task(
    TaskSpec(
        name=NAME,
        aliases=("judge",),
        summary="The classifier that keeps harmless draft tokens in judge decoding. The target labels them itself",
        options=Options,
        needs_draft=True,
        build_module=lambda options, config, dataset: JudgeClassifierModule(options, config),
    )
)
