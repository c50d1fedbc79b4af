"""SpecBranch: PEARL, with a fork at each doubtful token. The target's row at the fork selects a branch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    Requirements,
)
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
from outrider.platform.core.segments import Readout
from outrider.platform.settings.schema import Checked, option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint
    from outrider.platform.models.predictors.fork_predictor import ForkPredictor


@dataclass(frozen=True)
class Options(Checked):
    draft_length: int | None = option(
        None, "Tokens in a branch; by default from the measured speed ratio", low=1, high=256, search=(2, 10)
    )
    branches: int = option(6, "The most branches at a fork", low=1, high=64, search=(2, 8))
    threshold: float = option(0.25, "Fork at a token less sure than this", low=0, high=1, search=(0.05, 0.7))
    predictor: str | None = option(None, "What `outrider train specbranch` wrote, to place the forks with")
    drafter: ExpanderName = expander_option()


def open_predictor(options: Options, target: "Checkpoint") -> "ForkPredictor | None":
    from outrider.platform.models.predictors.fork_predictor import (
        ForkPredictor,  # torch, which listing the methods does not need
    )

    return ForkPredictor(options.predictor, target) if options.predictor else None


def make_loop(options: Options, cast: LoopContext) -> OverlappedLoop:
    predictor = open_predictor(options, cast.checkpoint)

    def cut(confidences: list[float], readout: Readout, row: int, token: int) -> int:
        accepted = predictor(readout, row, token) if predictor else "some"
        doubtful = (index for index, confidence in enumerate(confidences) if confidence < options.threshold)
        return {"none": 0, "some": next(doubtful, len(confidences)), "all": len(confidences)}[accepted]

    return OverlappedLoop(cast, cut, predictor.aux_layers if predictor else ())


def requirements(options: Options) -> Requirements:
    needed = expander_requirements(options.drafter)
    cost_tables = options.drafter == "model" and not options.draft_length
    return replace(needed, cost_tables=cost_tables, replay="none" if options.predictor else needed.replay)


register(
    SpeculativeMethod(
        name="specbranch",
        summary="PEARL that forks at doubtful tokens, and drafts every branch while the target verifies.",
        paper="Shen et al., SpecBranch: Speculative Decoding via Hybrid Drafting and Rollback-Aware Branch Parallelism",
        deviations="The branch that is kept is the one that the target drew, since the paper's rule at the fork is not "
        "exact when sampling. The number of branches is rounded up, not down, so that a doubtful token always "
        "has a rival.",
        options=Options,
        drafter=lambda options, resources: AsyncDrafter(
            named_expander(options.drafter, resources),
            overlapped_draft_length(options.draft_length, resources),
            options.branches,
        ),
        loop=make_loop,
        check=open_predictor,
        requires=requirements,
    )
)
