"""Measures how far each changed target is from the unchanged one, on the sweep's own prompts and replies."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from outrider.pipelines.engine.client import Job
from outrider.pipelines.workers.weight_cache import WeightCache
from outrider.platform.config import DecoderConfig
from outrider.tuning.evaluation.kl_divergence import Divergence, ScoredText, measure_divergence, target_logits
from outrider.tuning.method_config import describe_settings, with_settings

log = logging.getLogger(__name__)

_MAX_REPLY_TOKENS = 128  # of one reply, so that several prompts count
_MAX_POSITIONS = 1024  # the reference's logits are kept in memory
_MIN_POSITIONS, _MAX_TOKENS = 256, 4096  # with long prompts, fewer positions keep the prefill short


class DivergenceMeter:
    """Compares the predictions of each changed target with the unchanged target's, along the latter's replies."""

    def __init__(
        self,
        config: DecoderConfig,
        jobs: Sequence[Job],
        replies: Sequence[list[int]],
        weight_cache: WeightCache | None = None,
    ) -> None:
        self._config, self._weight_cache, self._texts = config, weight_cache, list[ScoredText]()
        self._positions = tokens = 0
        for (prompt, params), reply in zip(jobs, replies, strict=True):
            if self._positions >= _MAX_POSITIONS or (self._positions >= _MIN_POSITIONS and tokens >= _MAX_TOKENS):
                break
            text = prompt + reply[:_MAX_REPLY_TOKENS][:-1]  # each position predicts one token of the reply
            self._texts.append(ScoredText(text, len(prompt) - 1, config.model_source.adapter_index(params.lora)))
            self._positions, tokens = self._positions + len(text) - len(prompt) + 1, tokens + len(text)

    def measure(self, settings: Mapping[str, Any]) -> Divergence:
        """Loads the target with these decoder settings. The first call loads the unchanged target before it."""
        changed = with_settings(self._config, settings)
        divergence = measure_divergence(self._reference, target_logits(changed, self._texts, self._weight_cache))
        log.info(
            "With %s, the mean KL divergence is %.2g and %.1f%% of the top tokens change, over %d positions.",
            describe_settings(settings),
            divergence.mean_kl,
            100 * divergence.changed_top_tokens,
            self._positions,
        )
        return divergence

    @cached_property
    def _reference(self) -> list[np.ndarray]:
        return list(target_logits(self._config, self._texts, self._weight_cache))
