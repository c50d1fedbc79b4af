"""Scores given texts as if a method and the baseline had generated them."""

from outrider import OutriderError
from outrider.platform.prompts import Prompt
from outrider.tuning.bench.measure import TimedOutput
from outrider.tuning.bench.quality import QualityEvaluator
from outrider.tuning.evaluation.scoring import AnswerScorer


def prompt(reference=None, **fields):
    return Prompt(0, "a.jsonl, line 1", "Q", reference=reference, **fields)


def timed_outputs(*texts):
    return [[OutriderError() if t is None else TimedOutput(list(t.encode()), 1, 1, 0, 0, 1, text=t) for t in texts]]


def quality(prompts, texts, baseline_texts, scorer=None):
    evaluator = QualityEvaluator(prompts, AnswerScorer.from_name(scorer), str)
    return evaluator.evaluate(timed_outputs(*texts), timed_outputs(*baseline_texts))
