"""Measures how far one model's next-token distributions are from a reference model's, on the same text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from outrider.pipelines.workers.placement import plan_target
from outrider.pipelines.workers.weight_cache import WeightCache
from outrider.platform.backends.loader import load_model, plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import OutriderError
from outrider.platform.core.model import Model
from outrider.platform.core.segments import OutputSpec
from outrider.platform.kv_cache.hybrid import make_allocator
from outrider.platform.profiling import machine

_CHUNK = 256


class ScoredText(NamedTuple):
    """Tokens to run through a model. The predictions from position `first_scored` on are compared."""

    tokens: list[int]
    first_scored: int
    adapter: int = 0  # as in `Segment`


class Divergence(NamedTuple):
    """The difference between two models' predictions. The fields are also metrics of a `SummaryRow`."""

    mean_kl: float  # the mean over the positions of KL(reference || model), in nats
    changed_top_tokens: float  # the share of positions at which the most likely token differs


def target_logits(
    config: DecoderConfig, texts: Sequence[ScoredText], weight_cache: WeightCache | None = None
) -> Iterator[np.ndarray]:
    """Loads the config's target in this process, and yields each text's logits as [scored positions, vocabulary].

    Weights that `weight_cache` has are not loaded again.
    """
    slots = max(len(text.tokens) for text in texts) + 1
    config = replace(config.on_one_device(), cache_tokens=slots, max_batch=1, prefill_chunk=_CHUNK)
    checkpoint = Checkpoint(config.model_source)
    plan = plan_model(checkpoint, config, "target", with_window_slots=True)
    load = partial(load_model, checkpoint, plan)
    model = weight_cache.get_or_load(plan_target(config), plan, load) if weight_cache else load()
    try:
        for text in texts:
            yield _scored_logits(model, text)
    finally:
        del model
        machine.release_memory(plan.device)


def measure_divergence(reference: Iterable[np.ndarray], logits: Iterable[np.ndarray]) -> Divergence:
    """Compares two models' logits, which come as one array of [positions, vocabulary] for each text."""
    total_kl, changed, positions = 0.0, 0, 0
    for expected, actual in zip(map(log_softmax, reference), map(log_softmax, logits), strict=True):
        possible = expected != -np.inf
        total_kl += float((np.exp(expected[possible]) * (expected[possible] - actual[possible])).sum())
        changed += int((expected.argmax(-1) != actual.argmax(-1)).sum())
        positions += len(expected)
    if not np.isfinite(total_kl):
        raise OutriderError("The KL divergence is not finite, so a model's logits have overflowed.")
    return Divergence(max(0.0, total_kl / positions), changed / positions)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return torch.tensor(logits, dtype=torch.float64).log_softmax(-1).numpy()


def _scored_logits(model: Model, text: ScoredText) -> np.ndarray:
    """The scored rows have passes of their own, so that they read the earlier tokens from the KV cache."""
    kv = make_allocator(model.num_kv_slots, model.hybrid_cache).new_sequence(adapter=text.adapter)
    first, end, logits = text.first_scored, len(text.tokens), []
    for start, stop in pairwise([*range(0, first, _CHUNK), *range(first, end, _CHUNK), end]):
        output_spec = OutputSpec(range(stop - start), logits=True) if start >= first else OutputSpec()
        [readout] = model.run([segment := kv.prefill_segment(text.tokens[start:stop], end, output_spec)])
        kv.keep(segment.slots)
        if readout.logits is not None:
            logits.append(readout.logits.float().cpu().numpy().copy())
    return np.concatenate(logits)
