"""The speculation module of speculative pipeline decoding."""

from outrider.tuning.training.feature_task import TaskSpec
from outrider.tuning.training.registry import register_task
from outrider.tuning.training.tasks.spd.module import SpdTrainModule
from outrider.tuning.training.tasks.spd.options import SpdTrainingOptions

register_task(
    TaskSpec(
        name="spd",
        aliases=("speculative-pipeline-decoding",),
        summary="The module that drafts each next token of a pipeline, from the states of the tokens in flight",
        options=SpdTrainingOptions,
        aux_hidden_layers=lambda options, target: options.layout(target).anchors,
        build_module=SpdTrainModule,
    )
)
