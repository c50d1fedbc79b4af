"""Scores from lm-eval's tasks, decoded in this process. Importing this imports neither lm-eval nor torch."""

from outrider.tuning.evaluation.harness import LmEvalHarness, LmEvalScores, TaskScore
from outrider.tuning.evaluation.lm_eval_tasks import LmEvalTasks

__all__ = ["LmEvalHarness", "LmEvalScores", "LmEvalTasks", "TaskScore"]
