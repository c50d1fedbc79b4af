"""Speculative speculative decoding: the next draft is ready before the target has judged this one."""

from dataclasses import dataclass
from typing import Literal

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.speculative import (
    ExpanderName,
    SpeculativeMethod,
    expander_option,
    expander_requirements,
    named_expander,
)
from outrider.pipelines.speculative.draft_sampling import chosen_rule
from outrider.pipelines.speculative.drafter import DrafterContext
from outrider.pipelines.speculative.drafters.saguaro import SaguaroDrafter, SaguaroSettings
from outrider.pipelines.speculative.expander import GreedyExpander
from outrider.pipelines.speculative.loops.sequential import SequentialLoop
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    draft_length: int = option(4, "Tokens in a draft", low=1, high=64, search=(2, 8))
    branches: int = option(24, "Outcomes that are prepared for", low=1, high=1024, search=(2, 32))
    fan_out: Literal["geometric", "uniform", "confidence"] = option(
        "confidence", "How the branches are shared among a draft's slots", search=["geometric", "confidence"]
    )
    fallback: Literal["auto", "jit", "fast"] = option(
        "auto", "On a miss, draft while the target waits, or copy. auto waits in a batch of 1 or 2"
    )
    rule: Literal["match", "rejection"] = option("match", "rejection keeps plain's distribution, but not its tokens")
    sampler_x: float = option(1.0, "Saguaro sampling: scales the cached tokens' odds of being drafted", low=0, high=1)
    drafter: ExpanderName = expander_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sampler_x != 1 and self.rule != "rejection":
            raise InputError("sampler_x shapes the residual of rejection sampling. Set rule=rejection too.")


def drafter(options: Options, resources: DrafterContext) -> SaguaroDrafter:
    samples = options.rule == "rejection"
    guesser, damping = named_expander(options.drafter, resources), options.sampler_x if samples else None
    return SaguaroDrafter(
        GreedyExpander(guesser) if samples else guesser,
        named_expander("prompt-lookup", resources),
        SaguaroSettings(options.draft_length, options.branches, options.fan_out, options.fallback, damping),
    )


register(
    SpeculativeMethod(
        name="saguaro",
        aliases=("ssd",),
        summary="While the target verifies, the drafter prepares the next draft for the likeliest outcomes.",
        paper="Kumar et al., Speculative Speculative Decoding",
        deviations="The branch that is hit keeps its cache, so no pass rebuilds it. Outcomes are ranked under the shared "
        "noise. The fast fallback copies an n-gram, where the authors send random tokens. The default "
        "fan-out, `confidence`, is not in the paper, and hits more often than its geometric one.",
        options=Options,
        drafter=drafter,
        loop=lambda options, context: SequentialLoop(context, drafter_prepares=True),
        rule=chosen_rule,
        requires=lambda options: expander_requirements(options.drafter),
    )
)
