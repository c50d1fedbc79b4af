"""EAGLE and EAGLE-3 heads."""

from outrider.tuning.training.feature_task import TaskSpec
from outrider.tuning.training.registry import register_task
from outrider.tuning.training.tasks.eagle.module import Eagle3TrainingOptions, EagleModule, EagleTrainingOptions

register_task(TaskSpec("eagle", EagleTrainingOptions, EagleModule))
register_task(TaskSpec("eagle3", Eagle3TrainingOptions, EagleModule))
