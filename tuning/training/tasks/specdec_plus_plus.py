"""SpecDec++'s acceptance head, fitted to which of a draft model's tokens are the target's own."""

from dataclasses import dataclass

from torch import Tensor

from outrider.platform.config import DecoderConfig
from outrider.platform.core.segments import OutputSpec
from outrider.platform.settings.schema import option
from outrider.tuning.training.data import TrainingText
from outrider.tuning.training.feature_task import TaskSpec
from outrider.tuning.training.registry import register_task
from outrider.tuning.training.teacher_forcing import Substitution, TeacherForcedModel
from outrider.tuning.training.token_classifier import ClassifierModule, ClassifierOptions

NAME = "specdec-plus-plus"


@dataclass(frozen=True)
class Options(ClassifierOptions):
    """The options of `outrider train specdec-plus-plus`."""

    learning_rate: float = option(1e-3, "The peak learning rate, which decays linearly to zero", low=0, high=10)
    blocks: int = option(1, "Residual blocks before the last layer", low=0, high=8)


class AcceptanceClassifierModule(ClassifierModule):
    """A classifier on the draft model's hidden state at a drafted token, which predicts whether it is accepted."""

    def __init__(self, options: Options, config: DecoderConfig) -> None:
        draft = TeacherForcedModel(config, "draft", substitutes=True)
        super().__init__(NAME, options, config, draft.checkpoint, options.blocks)
        self._draft_model = draft

    def label(self, text: TrainingText) -> list[tuple[Tensor, bool]]:
        """A drafted token is verified only after accepted ones, so each is drafted after the target's own text."""
        drafted = self._draft_model.greedy_tokens(text, self._target.vocab_size)
        spec = OutputSpec([0], hidden_states=True)
        substitutions = [Substitution(index, [token], spec) for index, token in enumerate(drafted)]
        states = [readout.hidden_states for readout in self._draft_model.substitute(text, substitutions)]
        rows = zip(states, drafted, text.reply, strict=False)
        return [(state[0], token == expected) for state, token, expected in rows if state is not None]


register_task(
    TaskSpec(
        name=NAME,
        summary="The head that tells SpecDec++ when to stop drafting, for one target and draft model",
        options=Options,
        needs_draft=True,
        build_module=lambda options, config, dataset: AcceptanceClassifierModule(options, config),
    )
)
