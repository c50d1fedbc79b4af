"""Speculative pipeline decoding: the target's stages each work on a different token, and a drafter keeps them fed."""

from dataclasses import dataclass, replace

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    DraftRequirement,
    Requirements,
)
from outrider.pipelines.registry.speculative import (
    ExpanderName,
    SpeculativeMethod,
    expander_option,
    expander_requirements,
    named_expander,
)
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext
from outrider.pipelines.speculative.drafters.async_drafter import AsyncDrafter
from outrider.pipelines.speculative.loops.pipelined import PipelinedLoop
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import Checked, option

_HEAD = "outrider.platform.models.draft.spd:SpdHead"


@dataclass(frozen=True)
class Options(Checked):
    stages: int | None = option(None, "By default the module's, or as many as there are devices", low=1, high=1024)
    stage_layers: list[int] | None = option(None, "The layers in each stage, if they are not to be even")
    drafter: ExpanderName | None = expander_option(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stage_layers is not None and min(self.stage_layers, default=0) < 1:
            raise InputError(f"stage_layers must give each stage at least one layer, not {self.stage_layers}.")
        if self.stages and self.stage_layers and self.stages != len(self.stage_layers):
            raise InputError(f"stage_layers has {len(self.stage_layers)} entries, for {self.stages} stages.")


def drafter(options: Options, resources: DrafterContext) -> Drafter:
    # These need torch, which listing the methods does not.
    from outrider.pipelines.speculative.drafters.spd import SpdDrafter
    from outrider.platform.models.draft.spd import SpdModel

    if isinstance(resources.draft_model, SpdModel):
        return SpdDrafter(resources.draft_model, resources.vocab_size)
    source = options.drafter or ("model" if resources.draft_model else "prompt-lookup")
    return AsyncDrafter(named_expander(source, resources), draft_length=lambda histories: 1)


def requirements(options: Options) -> Requirements:
    needed = expander_requirements(options.drafter or "model", chains_only=True)
    draft = DraftRequirement(needed.draft.use if options.drafter else "optional", _HEAD)
    return replace(needed, draft=draft, pipeline_stages=options.stage_layers or options.stages or "auto")


register(
    SpeculativeMethod(
        name="speculative-pipeline-decoding",
        aliases=("spd",),
        summary="Splits the target into stages, and keeps every one of them busy with a guessed token.",
        paper="Yu et al., Speculative Pipeline Decoding",
        deviations="The head sits on the last stage, and any ordinary drafter can stand in for the module. With uneven "
        "stages a token's level follows the layers that it has really finished, where the authors count every "
        "stage as the largest.",
        options=Options,
        drafter=drafter,
        loop=lambda options, context: PipelinedLoop(context),
        requires=requirements,
    )
)
