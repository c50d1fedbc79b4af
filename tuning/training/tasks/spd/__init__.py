"""The speculation module of speculative pipeline decoding."""

from outrider.tuning.training.feature_task import TaskSpec
from outrider.tuning.training.registry import register_task
from outrider.tuning.training.tasks.spd.module import SpdTrainingOptions, SpdTrainModule

register_task(TaskSpec("spd", SpdTrainingOptions, SpdTrainModule), "speculative-pipeline-decoding")
