"""Scoring of replies: by reference answers, or on lm-eval's tasks. Importing this imports neither lm-eval nor torch."""

from outrider.tuning.evaluation.harness import LmEvalHarness, LmEvalScores, TaskScore
from outrider.tuning.evaluation.lm_eval_tasks import LmEvalTasks

__all__ = ["LmEvalHarness", "LmEvalScores", "LmEvalTasks", "TaskScore"]
