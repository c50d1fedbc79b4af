"""EAGLE and EAGLE-3 heads."""

from functools import partial

from outrider.tuning.training.feature_task import TaskSpec
from outrider.tuning.training.registry import register_task
from outrider.tuning.training.tasks.eagle.module import Eagle3TrainingOptions, EagleModule, EagleTrainingOptions
from outrider.tuning.training.tasks.eagle.network import Eagle3Network, EagleNetwork

register_task(
    TaskSpec(
        name="eagle",
        summary="A layer that predicts the target's next final state, for the target's own head to read",
        options=EagleTrainingOptions,
        aux_hidden_layers=EagleTrainingOptions.aux_hidden_layers,
        build_module=partial(EagleModule, EagleNetwork),
    )
)
register_task(
    TaskSpec(
        name="eagle3",
        summary="A layer that drafts from three of the target's layers, and is trained on its own outputs too",
        options=Eagle3TrainingOptions,
        aux_hidden_layers=Eagle3TrainingOptions.aux_hidden_layers,
        build_module=partial(EagleModule, Eagle3Network),
    )
)
