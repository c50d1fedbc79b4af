"""Chooses a drafter's trimmed vocabulary (Ben Shoham, Balancing Coverage and Draft Latency in Vocabulary Trimming).

The commonest tokens of the target's replies are kept. Their number weighs coverage against the FLOPs that are saved.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.pipelines.decoder import Decoder
from outrider.pipelines.speculative.head_detection import open_head
from outrider.platform.backends.loader import plan_model
from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.config import DecoderConfig
from outrider.platform.core.errors import InputError
from outrider.platform.core.files import write_atomically
from outrider.platform.models.draft.pard import PardHead
from outrider.platform.models.draft.reduced_vocab import FILE_NAME, TrimmedVocab
from outrider.platform.profiling.flops import flops_per_token
from outrider.platform.settings.schema import Checked, option
from outrider.platform.text.tokenizer import Tokenizer
from outrider.tuning.progress import ProgressCallback
from outrider.tuning.training.data import TrainingText

_FOLDS = 10

Curve = NDArray[np.float64]  # entry i is for a head of i + 1 tokens


@dataclass(frozen=True)
class Options(Checked):
    """The options of `outrider train draft-vocab-trimming`."""

    coverage_weight: float = option(0.8, "The weight of coverage, against the share of FLOPs saved", low=0, high=1)
    min_coverage: float = option(0.9, "The least share of a reply's tokens that must be kept", low=0, high=1)
    size: int | None = option(None, "Keep this many tokens, whatever the other options say", low=1)


def ranking(replies: list[list[int]], vocab_size: int) -> NDArray[np.intp]:
    """Ids, commonest first. Ties go to the lower id, which in a BPE vocabulary is the commoner token."""
    return np.argsort(-_counts(replies, vocab_size), kind="stable")


def coverage(replies: list[list[int]], vocab_size: int) -> Curve:
    """The coverage at each size. It is cross-validated, since any text is wholly covered by its own few tokens."""
    hits = np.zeros(vocab_size)
    for fold in range(min(_FOLDS, len(replies))):
        others = [reply for index, reply in enumerate(replies) if index % _FOLDS != fold]
        hits += _counts(replies[fold::_FOLDS], vocab_size)[ranking(others, vocab_size)]
    return hits.cumsum() / max(1, hits.sum())


def best_size(covered: Curve, saved: Curve, options: Options) -> int:
    utility = options.coverage_weight * covered + (1 - options.coverage_weight) * saved
    utility[:-1][covered[:-1] < options.min_coverage] = -np.inf
    return min(options.size or 1 + int(utility.argmax()), len(covered))


def _counts(replies: list[list[int]], vocab_size: int) -> NDArray[np.intp]:
    return np.bincount([token for reply in replies for token in reply], minlength=vocab_size)[:vocab_size]


def _drafter(config: DecoderConfig) -> tuple[Checkpoint, float]:
    """Returns a model whose LM head has the shape of the drafter's, and the FLOPs of drafting one token."""
    if head := open_head(config.draft_source, target := Checkpoint(config.model_source)):
        return (head.checkpoint if isinstance(head, PardHead) else target), head.flops_per_token
    return (draft := Checkpoint(config.draft_source)), flops_per_token(draft)


def check(options: Options, config: DecoderConfig, target: Decoder) -> None:
    if not config.draft:
        raise InputError("A vocabulary is weighed against the cost of a draft model. Name one with --draft.")
    drafter, _ = _drafter(config)
    target.tokenizer.check_same_vocab(Tokenizer(drafter))
    plan_model(drafter, DecoderConfig.from_values(config.values(), {"draft_vocabulary": 1}), "draft")


def choose(
    options: Options, config: DecoderConfig, texts: list[TrainingText], out: Path, progress: ProgressCallback
) -> tuple[dict[str, Any], dict[str, float]]:
    drafter, flops = _drafter(config)
    replies, vocab_size = [text.reply for text in texts], drafter.vocab_size
    covered = coverage(replies, vocab_size)
    head_share = min(1.0, 2 * drafter.config.hidden_size * vocab_size / flops)
    saved = head_share * (1 - np.arange(1, vocab_size + 1) / vocab_size)
    size = best_size(covered, saved, options)
    kept = np.sort(ranking(replies, vocab_size)[:size])
    write_atomically(out / FILE_NAME, TrimmedVocab(tuple(kept.tolist()), vocab_size).file_bytes())
    metrics = {"kept_tokens": size, "coverage": float(covered[size - 1]), "draft_flops_saved": float(saved[size - 1])}
    return {"draft_vocabulary": str(out / FILE_NAME)}, metrics
