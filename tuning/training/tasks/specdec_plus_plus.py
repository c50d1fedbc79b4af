"""SpecDec++'s acceptance head, fitted to which of a draft model's guesses are the target's own tokens."""

from dataclasses import dataclass

from torch import Tensor

from outrider.pipelines.methods.speculative.draft_model.specdec_plus_plus import NAME
from outrider.platform.config import DecoderConfig
from outrider.platform.core.segments import OutputSpec, SamplingMetadata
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
    learning_rate: float = option(1e-3, "At its peak, from which it falls in a line to zero", low=0, high=10)
    blocks: int = option(1, "Residual blocks before the last layer", low=0, high=8)


class AcceptanceClassifierModule(ClassifierModule):
    def __init__(self, options: Options, config: DecoderConfig) -> None:
        draft = TeacherForcedModel(config, "draft")
        super().__init__(NAME, options, config, draft.checkpoint, options.blocks)
        self._draft = draft

    def label(self, text: TrainingText) -> list[tuple[Tensor, bool]]:
        """A guess is only ever checked after accepted ones, so each is made after the target's own text."""
        guesses = self._draft.read(text, [SamplingMetadata()] * len(text.reply), self._target.vocab_size)
        branches = [
            Substitution(place, [guess], OutputSpec([0], hidden_states=True))
            for place, (guess, _) in enumerate(guesses)
        ]
        return [
            (readout.hidden_states[0], guess == token)
            for readout, (guess, _), token in zip(
                self._draft.substitute(text, branches), guesses, text.reply, strict=False
            )
            if readout.hidden_states is not None
        ]


register_task(
    TaskSpec(
        name=NAME,
        summary="The head that tells SpecDec++ when to stop drafting, for one target and draft model",
        options=Options,
        needs_draft=True,
        aux_hidden_layers=lambda options, target: (),
        build_module=lambda options, config, corpus: AcceptanceClassifierModule(options, config),
    )
)
