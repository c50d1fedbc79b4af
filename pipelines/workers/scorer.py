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
        from outrider.platform.backends.loader import weight_format
        from outrider.platform.models.reward.model_scorers import plan_scorer
        from outrider.platform.profiling import machine

        plan = plan_scorer(config, settings, concurrent_workers)
        self._scorer = scorer = plan.load()
        checkpoint, model = plan.checkpoint, plan.model
        log.info("Scoring with %s, read as %s", name, plan.spec.format)
        return ModelInfo(
            name,
            checkpoint.revision,
            scorer.description,
            model.backend,
            weight_format(checkpoint, model),
            machine.device_name(model.device),
            model.device,
            model.threads,
            model.quantization,
            scorer.weight_bytes,
            scorer.slot_bytes,
            scorer.num_kv_slots,
        )

    def score(self, inputs: Sequence[ScorerInput]) -> ScorerResults:
        return self._scorer.score(inputs)

    def reset(self) -> None:
        self._scorer.reset()

    def ping(self) -> None:
        """Returns at once, which shows that the worker is alive."""
