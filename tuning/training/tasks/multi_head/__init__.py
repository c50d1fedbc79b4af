"""Heads that draft several tokens from one final hidden state of the target."""

from outrider.platform.checkpoints.checkpoint import Checkpoint
from outrider.platform.models.builder import check_native
from outrider.tuning.training.feature_task import TaskSpec
from outrider.tuning.training.registry import register_task
from outrider.tuning.training.tasks.multi_head import hydra, medusa, mlp_speculator


def _aux_hidden_layers(method: str, target: Checkpoint, whole_prompt: bool = False) -> tuple[int, ...]:
    """Every text comes with its reply's final hidden states, so a layer is needed only to read the prompt's too."""
    check_native(target, method)
    return (target.num_layers,) if whole_prompt else ()


register_task(
    TaskSpec(
        name="medusa",
        aliases=("blockwise-parallel",),
        summary="Heads that each draft one position further ahead, from the target's last hidden state",
        options=medusa.Options,
        aux_hidden_layers=lambda _, target: _aux_hidden_layers("medusa", target),
        build_module=medusa.MedusaModule,
    )
)
register_task(
    TaskSpec(
        name="hydra",
        summary="Heads that also read the tokens drafted before them",
        options=hydra.Options,
        aux_hidden_layers=lambda options, target: _aux_hidden_layers("hydra", target, options.prefix),
        build_module=hydra.HydraModule,
    )
)
register_task(
    TaskSpec(
        name="mlp-speculator",
        summary="A small recurrent network that starts from the target's last hidden state",
        options=mlp_speculator.Options,
        aux_hidden_layers=lambda _, target: _aux_hidden_layers("mlp-speculator", target),
        build_module=mlp_speculator.MlpSpeculatorModule,
    )
)
