"""SpecBranch: PEARL with a fork at each token of low confidence. The target's row at the fork selects a branch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.registry.speculative import ParallelOptions, register_speculative
from outrider.pipelines.speculative.drafter import DrafterContext
from outrider.pipelines.speculative.drafters.async_drafter import AsyncDrafter
from outrider.pipelines.speculative.loops.overlapped import OverlappedLoop
from outrider.platform.core.segments import Readout
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint
    from outrider.platform.models.predictors.fork_predictor import ForkPredictor


@dataclass(frozen=True)
class Options(ParallelOptions):
    """The options of `specbranch`."""

    draft_length: int | None = option(
        None, "A branch's length. By default the models' measured speeds set it", low=1, high=256, search=(2, 10)
    )
    branches: int = option(6, "The most branches at a fork", low=1, high=64, search=(2, 8))
    threshold: float = option(0.25, "Fork at a token whose confidence is below this", low=0, high=1, search=(0.05, 0.7))
    predictor: str | None = option(None, "The folder of the fork predictor that `outrider train specbranch` wrote")


def open_predictor(options: Options, target: "Checkpoint") -> "ForkPredictor | None":
    from outrider.platform.models.predictors.fork_predictor import ForkPredictor  # imports torch

    return ForkPredictor(options.predictor, target) if options.predictor else None


def drafter(options: Options, context: DrafterContext) -> AsyncDrafter:
    return AsyncDrafter(options.expander(context), context, options.draft_length, options.branches)


def make_loop(options: Options, context: LoopContext) -> OverlappedLoop:
    predictor = open_predictor(options, context.checkpoint)

    def cut(confidences: list[float], readout: Readout, row: int, token: int) -> int:
        accepted = predictor(readout, row, token) if predictor else "some"
        doubtful = (index for index, confidence in enumerate(confidences) if confidence < options.threshold)
        return {"none": 0, "some": next(doubtful, len(confidences)), "all": len(confidences)}[accepted]

    return OverlappedLoop(context, cut, predictor.aux_layers if predictor else ())


register_speculative(
    name="specbranch",
    summary="A form of PEARL that forks at tokens of low confidence, and drafts every branch while the target "
    "verifies.",
    paper="Shen et al., SpecBranch: Speculative Decoding via Hybrid Drafting and Rollback-Aware Branch Parallelism",
    deviations="The paper's rule at a fork is not exact when sampling, so the branch that is kept is the one whose "
    "token the target sampled. With `rule=rejection`, the branches are sampled without replacement and tried in turn. "
    "The number of branches is rounded up, not down, so that a token of low confidence always has an alternative.",
    options=Options,
    drafter=drafter,
    loop=make_loop,
    check=open_predictor,
    drafts_trees=True,
    drafts_ahead=True,
    requires=lambda options: options.requirements("none" if options.predictor else "target", not options.draft_length),
)
