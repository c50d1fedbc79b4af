"""Speculative speculative decoding (Saguaro): the next draft is ready before the target has verified the last."""

from dataclasses import dataclass
from typing import Literal

from outrider.pipelines.registry.speculative import ParallelOptions, borrow_drafter, register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext
from outrider.pipelines.speculative.drafters.saguaro import SaguaroDrafter, SaguaroSettings
from outrider.pipelines.speculative.expander import DrafterAsExpander
from outrider.pipelines.speculative.loops.sequential import SequentialLoop
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(ParallelOptions):
    """The options of `saguaro`."""

    draft_length: int = option(4, "The number of tokens in a draft", low=1, high=64, search=(2, 8))
    branches: int = option(
        24, "The number of verification outcomes for which the next draft is prepared", low=1, high=1024, search=(2, 32)
    )
    fan_out: Literal["geometric", "uniform", "confidence"] = option(
        "confidence", "How the branches are shared among the positions of a draft", search=["geometric", "confidence"]
    )
    fallback: Literal["auto", "jit", "fast"] = option(
        "auto",
        "What to do after an outcome that was not prepared: `jit` drafts while the target waits, and `fast` copies "
        "an n-gram. `auto` is `jit` in a batch of 1 or 2",
    )
    sampler_x: float = option(
        1.0, "Saguaro sampling's factor on the probability of drafting a prepared outcome's token", low=0, high=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampler_x != 1 and self.rule != "rejection":
            raise InputError("sampler_x shapes the residual of rejection sampling. Set rule=rejection too.")


def drafter(options: Options, context: DrafterContext) -> SaguaroDrafter:
    settings = SaguaroSettings(
        options.draft_length, options.branches, options.fan_out, options.fallback, options.sampler_x
    )
    fallback = DrafterAsExpander(borrow_drafter("prompt-lookup", context))
    return SaguaroDrafter(options.expander(context), fallback, settings, context.draft_sampler)


register_speculative(
    name="saguaro",
    aliases=("ssd",),
    summary="While the target verifies, the drafter prepares the next draft for each of the likeliest outcomes.",
    paper="Kumar et al., Speculative Speculative Decoding",
    deviations="The branch that is hit keeps its KV cache, so no forward pass rebuilds it. Outcomes are ranked under "
    "the shared noise. The fast fallback copies an n-gram, whereas the authors send random tokens. The default "
    "fan-out, `confidence`, is not in the paper, and hits more often than the paper's geometric fan-out.",
    options=Options,
    drafter=drafter,
    loop=lambda options, context: SequentialLoop(context, drafter_prepares=True),
    requires=Options.requirements,
)
