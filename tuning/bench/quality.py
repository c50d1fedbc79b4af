"""What a method does to the replies: their score, and how far they are from plain's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean
from typing import Literal

from outrider.platform.core.errors import OutriderError
from outrider.platform.prompts import Prompt
from outrider.tuning.bench.measure import RepeatedOutputs, TimedOutput
from outrider.tuning.evaluation.scoring import AnswerScorer

MAX_SCORE_LOSS = 0.01
_MIN_INFORMATIVE_SCORE = (
    0.1  # where both sides score less, as on references in free text, a score has no room to show a loss
)
_Z_95 = 1.96

Interval = tuple[float, float]
LossBasis = Literal["score", "agreement", "lm-eval"]


@dataclass(frozen=True, kw_only=True)
class Quality:
    agreement: float | None = None  # share of positions with plain's token, over the longer of each two replies
    score: float | None = None  # over the prompts that can be scored
    score_interval: Interval | None = None  # 95%, over prompts
    gain_interval: Interval | None = None  # the same for its score less plain's, prompt by prompt
    score_by_category: dict[str, float] = field(default_factory=dict)
    score_loss: float = 0.0  # against plain; negative for a gain
    loss_basis: LossBasis = "agreement"


class QualityEvaluator:
    def __init__(
        self, prompts: Sequence[Prompt], scoring: AnswerScorer, decode: Callable[[Sequence[int]], str]
    ) -> None:
        scoring.check(prompts)
        self._prompts, self._scorer, self._decode = prompts, scoring, decode
        self._score_text = cache(self._score_uncached)  # the user's function may be slow, or not repeat

    def evaluate(self, own: RepeatedOutputs, plain: RepeatedOutputs) -> Quality:
        """Categories whose scores tell nothing are judged by agreement, and the greater of the two losses counts."""
        ours, theirs = self._scores(own), self._scores(plain)
        groups: dict[str | None, list[int]] = {}
        for index in ours:
            groups.setdefault(self._prompts[index].category, []).append(index)
        highs = {kind: max(fmean(side[i] for i in group) for side in (ours, theirs)) for kind, group in groups.items()}
        telling = {index for kind, group in groups.items() if highs[kind] >= _MIN_INFORMATIVE_SCORE for index in group}
        every = range(len(own[0]))
        losses: dict[LossBasis, float] = {}
        if telling:
            losses["score"] = fmean(theirs[index] - ours[index] for index in telling)
        if others := [index for index in every if index not in telling]:
            losses["agreement"] = 1 - agreement(own, plain, others)
        basis = max(losses, key=losses.__getitem__)
        return Quality(
            agreement=agreement(own, plain, every),
            score=fmean(ours.values()) if ours else None,
            score_interval=_wilson_interval(list(ours.values())) if ours else None,
            gain_interval=_paired_interval([ours[i] - theirs[i] for i in ours]) if ours and own is not plain else None,
            score_by_category={kind: fmean(ours[i] for i in group) for kind, group in groups.items() if kind},
            score_loss=round(losses[basis], 9),  # so that one miss in a hundred is within 0.01
            loss_basis=basis,
        )

    def _scores(self, replies: RepeatedOutputs) -> dict[int, float]:
        """By prompt, over the repeats. A request that failed scores nothing."""
        return {
            index: fmean(self._score(index, reply) if isinstance(reply, TimedOutput) else 0 for reply in repeats)
            for index, repeats in enumerate(zip(*replies, strict=True))
            if self._scorer.scorer_for(self._prompts[index])
        }

    def _score(self, index: int, reply: TimedOutput) -> float:
        return self._score_text(index, self._decode(reply.token_ids) if reply.text is None else reply.text)

    def _score_uncached(self, index: int, text: str) -> float:
        prompt = self._prompts[index]
        return self._scorer.score(prompt, prompt_text(prompt, self._decode), text) or 0.0


def _wilson_interval(scores: Sequence[float]) -> Interval:
    """Scores of just 0 and 1 vary the most, so for others it is wider than it need be."""
    mean, spread = fmean(scores), _Z_95**2 / len(scores)
    half = math.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    return max(0.0, (mean + spread / 2 - half) / (1 + spread)), min(1.0, (mean + spread / 2 + half) / (1 + spread))


def _paired_interval(gains: Sequence[float]) -> Interval:
    """Agresti and Min's, which adds half a prompt of each outcome, so that a few that agree prove nothing."""
    count = len(gains) + 2
    mean, square = sum(gains) / count, (sum(gain**2 for gain in gains) + 1) / count
    half = _Z_95 * math.sqrt((square - mean**2) / count)
    return max(-1.0, mean - half), min(1.0, mean + half)


def prompt_text(prompt: Prompt, decode: Callable[[Sequence[int]], str]) -> str:
    turns = [message["content"] for message in prompt.messages or () if message["role"] == "user"]
    return turns[-1] if turns else prompt.text or decode(prompt.token_ids or [])


def is_identical(own: TimedOutput | OutriderError, plain: TimedOutput | OutriderError) -> bool:
    if not (isinstance(own, TimedOutput) and isinstance(plain, TimedOutput)):
        return False
    return own.text == plain.text if _is_from_endpoint(own) else own.token_ids == plain.token_ids


def agreement(own: RepeatedOutputs, plain: RepeatedOutputs, prompts: Sequence[int]) -> float:
    """The share of positions at which the replies agree: of tokens, or for a server of characters."""
    as_text = any(_is_from_endpoint(reply) for repeat in own for reply in repeat)

    def sequence(reply: TimedOutput | OutriderError) -> Sequence[object]:
        return () if not isinstance(reply, TimedOutput) else (reply.text or "") if as_text else reply.token_ids

    same = positions = 0
    for repeats in zip(own, plain, strict=True):
        for index in prompts:
            ours, theirs = (sequence(side[index]) for side in repeats)
            same += sum(a == b for a, b in zip(ours, theirs, strict=False))
            positions += max(len(ours), len(theirs))
    return same / positions if positions else 1.0


def _is_from_endpoint(reply: TimedOutput | OutriderError) -> bool:
    """A server sends only text. Encoding that again need not give the tokens that the model chose."""
    return isinstance(reply, TimedOutput) and reply.reported_tokens is not None
