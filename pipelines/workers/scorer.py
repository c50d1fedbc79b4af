"""The worker that holds a scorer."""

import logging
from collections.abc import Sequence

from outrider.pipelines.workers.spec import ModelInfo
from outrider.platform.config import DecoderConfig
from outrider.platform.models.reward.scorer import FunctionScorer, Scorer, ScorerInput, ScorerResults, ScorerSettings
from outrider.platform.scoring.user_functions import FunctionFile

log = logging.getLogger(__name__)


class ScorerWorker:
    """Holds a reward model or a reward function, and scores batches of replies."""

    _scorer: Scorer

    def load(
        self, config: DecoderConfig, settings: ScorerSettings, function: FunctionFile | None, concurrent_workers: int
    ) -> ModelInfo:
        name = str(config.reward)
        if function:
            self._scorer = FunctionScorer(function)
            return ModelInfo(name, None, "a function", "python", "none", "cpu", "cpu", 1, None, 0, 0, 0)
        # Imported late, so that an actor for a reward function starts without torch and transformers.
        from outrider.pipelines.workers.base import describe_model
        from outrider.platform.models.reward.model_scorers import plan_scorer

        plan = plan_scorer(config, settings, concurrent_workers)
        self._scorer = scorer = plan.load()
        log.info("Scoring with %s, read as %s", name, plan.spec.format)
        return describe_model(name, plan.checkpoint, plan.model, scorer)

    def score(self, inputs: Sequence[ScorerInput]) -> ScorerResults:
        return self._scorer.score(inputs)

    def reset(self) -> None:
        self._scorer.reset()

    def ping(self) -> None:
        """Returns at once, which shows that the worker is alive."""
