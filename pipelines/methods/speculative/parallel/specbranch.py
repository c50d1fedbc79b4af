"""SpecBranch: PEARL, with a fork at each doubtful token. The target's row at the fork selects a branch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.registry.method import Method, register
from outrider.pipelines.registry.speculative import Source, open_source, source_needs, source_option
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
    drafter: Source = source_option()


def open_predictor(options: Options, target: "Checkpoint") -> "ForkPredictor | None":
    from outrider.platform.models.predictors.fork_predictor import (
        ForkPredictor,  # torch, which listing the methods does not need
    )

    return ForkPredictor(options.predictor, target) if options.predictor else None


def schedule(options: Options, cast: LoopContext) -> OverlappedLoop:
    predictor = open_predictor(options, cast.checkpoint)

    def cut(confidences: list[float], readout: Readout, row: int, token: int) -> int:
        accepted = predictor(readout, row, token) if predictor else "some"
        doubtful = (index for index, confidence in enumerate(confidences) if confidence < options.threshold)
        return {"none": 0, "some": next(doubtful, len(confidences)), "all": len(confidences)}[accepted]

    return OverlappedLoop(cast, cut, predictor.aux_layers if predictor else ())


register(
    Method(
        name="specbranch",
        summary="PEARL that forks at doubtful tokens, and drafts every branch while the target verifies.",
        paper="Shen et al., SpecBranch: Speculative Decoding via Hybrid Drafting and Rollback-Aware Branch Parallelism",
        deviations="The branch that is kept is the one that the target drew, since the paper's rule at the fork is not "
        "exact when sampling. The number of branches is rounded up, not down, so that a doubtful token always "
        "has a rival.",
        options=Options,
        drafter=lambda options, resources: AsyncDrafter(
            open_source(options.drafter, resources),
            overlapped_draft_length(options.draft_length, resources),
            options.branches,
        ),
        schedule=schedule,
        check=open_predictor,
        overlaps=True,
        draft_model="required",
        tailor=lambda options: (
            source_needs(options.drafter) | {"priced": options.drafter == "model" and not options.draft_length}
        ),
    )
)
