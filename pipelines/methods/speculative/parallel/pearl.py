"""PEARL: the drafter and the target work at the same time, with pre-verify and post-verify."""

from dataclasses import dataclass

from outrider.pipelines.registry.speculative import ParallelOptions, register_speculative
from outrider.pipelines.speculative.drafters.async_drafter import AsyncDrafter
from outrider.pipelines.speculative.loops.overlapped import OverlappedLoop
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(ParallelOptions):
    """The options of `pearl`."""

    draft_length: int | None = option(
        None, "The draft length. By default the models' measured speeds set it", low=1, high=256, search=(2, 10)
    )


register_speculative(
    name="pearl",
    summary="The drafter goes on drafting, on another device, while the target verifies.",
    paper="Liu et al., PEARL: Parallel Speculative Decoding with Adaptive Draft Length",
    deviations="Where a wider forward pass costs more, as on a CPU, the draft length is cut from the ratio of the "
    "models' speeds to the length that still pays. The paper's rule is `rule=rejection`.",
    options=Options,
    drafter=lambda options, context: AsyncDrafter(options.expander(context), context, options.draft_length),
    loop=lambda options, context: OverlappedLoop(context),
    drafts_ahead=True,
    requires=lambda options: options.requirements("all", cost_tables=not options.draft_length),
)
