"""Chooses how a decoder's reward model will run, which can be refused early, and then loads it."""

from dataclasses import dataclass

from outrider.platform.backends.loader import ModelPlan, plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.models.registry import is_native
from outrider.platform.models.reward.causal import CausalScorer
from outrider.platform.models.reward.formats import RewardModelSpec, resolve_reward_model
from outrider.platform.models.reward.model_scorer import ModelScorer
from outrider.platform.models.reward.scorer import ScorerSettings


@dataclass(frozen=True)
class ScorerPlan:
    checkpoint: Checkpoint
    spec: RewardModelSpec
    model: ModelPlan
    pass_rows: int

    def load(self) -> ModelScorer:
        if self.spec.causal:
            return CausalScorer(self.checkpoint, self.spec, self.model, self.pass_rows)
        from outrider.platform.models.reward.classifier import (
            ClassifierScorer,  # transformers' models are slow to import
        )

        return ClassifierScorer(self.checkpoint, self.spec, self.model)


def plan_scorer(config: DecoderConfig, settings: ScorerSettings, sharers: int = 1) -> ScorerPlan:
    """`sharers` scorers use the cores at once."""
    checkpoint = Checkpoint(str(config.reward))
    reading = resolve_reward_model(checkpoint, settings)
    language_model = reading.causal and not (reading.head.layers and is_native(checkpoint.config))
    plan = plan_model(checkpoint, config, "reward", sharers, language_model=language_model)
    return ScorerPlan(checkpoint, reading, plan, config.prefill_chunk)
