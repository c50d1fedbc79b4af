"""The classifiers of drafted tokens in judge decoding and SpecDec++, which are fitted to labelled hidden states."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.files import write_atomically
from outrider.platform.core.segments import OutputSpec
from outrider.platform.models.predictors.token_critic import FILE_NAME, CriticNetwork, critic_bytes
from outrider.platform.sampling.sampler import force_token
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingExample, TrainingText
from outrider.tuning.training.feature_task import TaskSpec, TrainingOptions, TrainModule, WeightedMean
from outrider.tuning.training.features import FeatureDataset
from outrider.tuning.training.registry import register_task
from outrider.tuning.training.teacher_forcing import Substitution, TeacherForcedModel


@dataclass(frozen=True)
class ClassifierOptions(TrainingOptions):
    """The options of a token classifier."""

    epochs: int = option(10, "Passes over the training texts", low=1)
    caution: float = option(1.0, "A bad token's weight in the loss, where a good token's is 1", low=0.01, high=100)


class ClassifierModule(TrainModule):
    """A classifier of drafted tokens as good or bad, from a hidden state of the model `source`."""

    method: ClassVar[str]  # the decoding method that uses the classifier

    def __init__(self, options: ClassifierOptions, config: DecoderConfig, source: Checkpoint, blocks: int) -> None:
        super().__init__(config)
        self._caution, self._source = options.caution, source
        self._width = source.config.get_text_config().hidden_size
        self._labelled: dict[str, tuple[Tensor, Tensor]] = {}  # states in bfloat16 and labels, by the text's key
        self.network = CriticNetwork(self._width, blocks)

    @abstractmethod
    def label(self, text: TrainingText) -> list[tuple[Tensor, bool]]:
        """Returns the hidden state at each labelled draft token of the text, and whether that token is good."""

    def loss(self, example: TrainingExample) -> tuple[Tensor, int]:
        logits, good = self._classify(example.text)
        weights = torch.where(good, 1.0, self._caution)
        return binary_cross_entropy_with_logits(logits, good.float(), weights, reduction="sum"), len(good)

    def evaluate(self, example: TrainingExample) -> dict[str, WeightedMean]:
        """A useful classifier's `precision` is well above `good_share`, which approving of everything would reach."""
        logits, good = self._classify(example.text)
        approved = logits > 0
        return {
            "accuracy": WeightedMean.share_true(approved == good),
            "good_share": WeightedMean.share_true(good),
            "precision": WeightedMean.share_true(good[approved]),
            "recall": WeightedMean.share_true(approved[good]),
        }

    def export(self, out: Path) -> dict[str, Any]:
        write_atomically(out / FILE_NAME, critic_bytes(self.network, self.method, self.target, self._source))
        return {"method": self.method, "options": {"predictor": str(out)}}

    def _classify(self, text: TrainingText) -> tuple[Tensor, Tensor]:
        if text.key not in self._labelled:
            labelled = self.label(text)
            states = torch.stack([state for state, _ in labelled]) if labelled else torch.empty(0, self._width)
            good = torch.tensor([good for _, good in labelled], dtype=torch.bool)
            self._labelled[text.key] = states.to("cpu", torch.bfloat16), good
        (states, good), device = self._labelled[text.key], self.network.out.weight.device
        return self.network(states.to(device).float()), good.to(device)


@dataclass(frozen=True)
class JudgeOptions(ClassifierOptions):
    """The options of `outrider train judge-decoding`."""

    horizon: int = option(4, "How many following tokens a drafted token is judged by", low=1, high=64)
    tolerance: float = option(4.0, "The most log-probability that a harmless token may cost, in nats", low=0)


class JudgeClassifierModule(ClassifierModule):
    """Judge decoding's linear classifier of the target's hidden state at a drafted token.

    The target labels the tokens itself, with no person and no reference. Wherever the draft model's token differs from
    the text, the target reads the drafted token and then the text's next few tokens. The drafted token is harmless if
    that run is not much less likely than the target's own was.
    """

    method = "judge-decoding"

    def __init__(self, options: JudgeOptions, config: DecoderConfig, dataset: FeatureDataset) -> None:
        target, draft = (TeacherForcedModel(config, role, substitutes=True) for role in ("target", "draft"))
        super().__init__(options, config, target.checkpoint, blocks=0)
        self._options, self._target_model, self._draft_model = options, target, draft

    def label(self, text: TrainingText) -> list[tuple[Tensor, bool]]:
        reply, horizon = text.reply, self._options.horizon
        drafted = self._draft_model.greedy_tokens(text, self.target.vocab_size)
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


@dataclass(frozen=True)
class SpecDecOptions(ClassifierOptions):
    """The options of `outrider train specdec-plus-plus`."""

    learning_rate: float = option(1e-3, "The peak learning rate, which decays linearly to zero", low=0, high=10)
    blocks: int = option(1, "Residual blocks before the last layer", low=0, high=8)


class AcceptanceClassifierModule(ClassifierModule):
    """SpecDec++'s head, which predicts from the draft model's hidden state at a token whether it is accepted."""

    method = "specdec-plus-plus"

    def __init__(self, options: SpecDecOptions, config: DecoderConfig, dataset: FeatureDataset) -> None:
        self._draft_model = draft = TeacherForcedModel(config, "draft", substitutes=True)
        super().__init__(options, config, draft.checkpoint, options.blocks)

    def label(self, text: TrainingText) -> list[tuple[Tensor, bool]]:
        """A drafted token is verified only after accepted ones, so each is drafted after the target's own text."""
        drafted = self._draft_model.greedy_tokens(text, self.target.vocab_size)
        spec = OutputSpec([0], hidden_states=True)
        substitutions = [Substitution(index, [token], spec) for index, token in enumerate(drafted)]
        states = [readout.hidden_states for readout in self._draft_model.substitute(text, substitutions)]
        rows = zip(states, drafted, text.reply, strict=False)
        return [(state[0], token == expected) for state, token, expected in rows if state is not None]


register_task(TaskSpec("judge-decoding", JudgeOptions, JudgeClassifierModule, needs_draft=True), "judge")
register_task(TaskSpec("specdec-plus-plus", SpecDecOptions, AcceptanceClassifierModule, needs_draft=True))
