"""Plans how a decoder's reward model will run, and loads it."""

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
    """A reward model that has been checked and planned, without reading its weights."""

    checkpoint: Checkpoint
    spec: RewardModelSpec
    model: ModelPlan
    pass_rows: int

    def load(self) -> ModelScorer:
        if self.spec.causal:
            return CausalScorer(self.checkpoint, self.spec, self.model, self.pass_rows)
        # Imported late, since transformers' models are slow to import.
        from outrider.platform.models.reward.classifier import ClassifierScorer

        return ClassifierScorer(self.checkpoint, self.spec, self.model)


def plan_scorer(config: DecoderConfig, settings: ScorerSettings, concurrent_workers: int = 1) -> ScorerPlan:
    """Raises `InputError` if `config.reward` cannot run. `concurrent_workers` scorers share the cores."""
    checkpoint = Checkpoint(str(config.reward))
    spec = resolve_reward_model(checkpoint, settings)
    language_model = spec.causal and not (spec.head.layers and is_native(checkpoint.config))
    plan = plan_model(checkpoint, config, "reward", concurrent_workers, language_model=language_model)
    return ScorerPlan(checkpoint, spec, plan, config.prefill_chunk)
