"""An existing small model, fine-tuned on the target's replies."""

from outrider.tuning.training.feature_task import TaskSpec
from outrider.tuning.training.registry import register_task
from outrider.tuning.training.tasks.draft_model import fastdraft, pard

register_task(
    TaskSpec(
        name="draft",
        aliases=("fastdraft",),
        summary="A draft model, distilled toward the target",
        options=fastdraft.Options,
        needs_draft=True,
        aux_hidden_layers=fastdraft.check_target,
        build_module=fastdraft.FastDraftModule,
    )
)
register_task(
    TaskSpec(
        name="pard",
        summary="A draft model, adapted to draft several tokens in one pass",
        options=pard.Options,
        needs_draft=True,
        aux_hidden_layers=pard.check_target,
        build_module=pard.PardModule,
    )
)
