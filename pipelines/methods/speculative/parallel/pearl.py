"""PEARL: the drafter and the target work at the same time, with pre-verify and post-verify."""

from dataclasses import dataclass, replace

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.speculative import (
    ExpanderName,
    SpeculativeMethod,
    expander_option,
    expander_requirements,
    named_expander,
)
from outrider.pipelines.speculative.drafters.async_drafter import AsyncDrafter
from outrider.pipelines.speculative.loops.draft_length import overlapped_draft_length
from outrider.pipelines.speculative.loops.overlapped import OverlappedLoop
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    draft_length: int | None = option(
        None, "Tokens drafted in a round; by default from the measured speed ratio", low=1, high=256, search=(2, 10)
    )
    drafter: ExpanderName = expander_option()


register(
    SpeculativeMethod(
        name="pearl",
        summary="The drafter goes on drafting while the target verifies, on another device.",
        paper="Liu et al., PEARL: Parallel Speculative Decoding with Adaptive Draft Length",
        deviations="Where a wider pass costs more, as on a CPU, the window is cut from the models' speed ratio to the "
        "width that still pays.",
        options=Options,
        drafter=lambda options, resources: AsyncDrafter(
            named_expander(options.drafter, resources), overlapped_draft_length(options.draft_length, resources)
        ),
        loop=lambda options, context: OverlappedLoop(context),
        requires=lambda options: replace(
            expander_requirements(options.drafter, chains_only=True),
            cost_tables=options.drafter == "model" and not options.draft_length,
        ),
    )
)
