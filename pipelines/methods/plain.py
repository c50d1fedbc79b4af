"""The baseline that every other method is measured against, and must equal."""

from typing import TYPE_CHECKING, Any

from outrider.pipelines.diffusion.loop import DiffusionLoop
from outrider.pipelines.diffusion.plan import CanvasOptions, DenoisingPlan
from outrider.pipelines.engine.actions import DecodeLoop
from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.registry.diffusion import check_diffusion_request
from outrider.pipelines.registry.method import Method, register
from outrider.pipelines.speculative.acceptance.rule import Exactness
from outrider.pipelines.speculative.loops.sequential import SequentialLoop
from outrider.platform.core.errors import InputError
from outrider.platform.sampling.params import SamplingParams

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint


def check(options: CanvasOptions, target: "Checkpoint") -> None:
    if target.denoiser_spec:
        DenoisingPlan(options, target)
    elif given := [name for name, value in vars(options).items() if value is not None]:
        raise InputError(f"{given[0]} is an option for diffusion models, and {target.name} is not one. Drop it.")


class PlainMethod(Method):
    """The baseline, which decodes both causal and diffusion models."""

    family = "plain"
    model_kinds = ("causal", "diffusion")

    def exactness_of(self, options: CanvasOptions) -> Exactness:
        return "exact"

    def decode_loop(self, options: CanvasOptions, context: LoopContext) -> DecodeLoop:
        if context.checkpoint.denoiser_spec:
            return DiffusionLoop(context, DenoisingPlan(options, context.checkpoint))
        return SequentialLoop(context)

    def check_request(self, options: Any, target: "Checkpoint", prompt: list[int], params: SamplingParams) -> None:
        check_diffusion_request(options, target, prompt, params)


register(
    PlainMethod(
        name="plain",
        summary="One token for each pass of the target. In a diffusion model, the likeliest of the first open block.",
        options=CanvasOptions,
        check=check,
    )
)
