"""The baseline that every other method is measured against, and must equal."""

from typing import TYPE_CHECKING

from outrider.pipelines.diffusion.loop import DiffusionLoop
from outrider.pipelines.diffusion.plan import CanvasOptions, DenoisingPlan
from outrider.pipelines.engine.actions import DecodeLoop
from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.registry.method import Method, register
from outrider.pipelines.speculative.loops.sequential import SequentialLoop
from outrider.platform.core.errors import InputError

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint


def check(options: CanvasOptions, target: "Checkpoint") -> None:
    if target.denoiser_spec:
        DenoisingPlan(options, target)
    elif given := [name for name, value in vars(options).items() if value is not None]:
        raise InputError(f"{given[0]} is an option for diffusion models, and {target.name} is not one. Drop it.")


def schedule(options: CanvasOptions, cast: LoopContext) -> DecodeLoop:
    return (
        DiffusionLoop(cast, DenoisingPlan(options, cast.checkpoint))
        if cast.checkpoint.denoiser_spec
        else SequentialLoop(cast)
    )


register(
    Method(
        name="plain",
        family="plain",
        summary="One token for each pass of the target. In a diffusion model, the likeliest of the first open block.",
        options=CanvasOptions,
        schedule=schedule,
        check=check,
    )
)
