"""Multi-token prediction: a layer that was trained with the target, and ships in its checkpoint, drafts a chain."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from outrider.pipelines.registry.method import Method, register
from outrider.pipelines.speculative.draft_sampling import rule_needs
from outrider.pipelines.speculative.trees.chain import ChainRuleOptions, make_chain_drafter
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint


@dataclass(frozen=True)
class Options(ChainRuleOptions):
    draft_length: int = option(3, "The most tokens drafted in a round", low=1, high=256, search=(1, 6))


def check(options: Options, target: "Checkpoint") -> None:
    from outrider.platform.models.draft.mtp import require_layout  # it imports torch

    require_layout(target)


register(
    Method(
        name="mtp",
        summary="The multi-token-prediction layer in the target's own checkpoint drafts a chain.",
        paper="DeepSeek-AI, DeepSeek-V3 Technical Report",
        deviations="The first layer drafts at every depth, from its own normed output. "
        "If a checkpoint has further ones, they are not used.",
        options=Options,
        drafter=make_chain_drafter,
        tailor=rule_needs,
        draft_model="required",
        head="outrider.platform.models.draft.mtp:MtpHead",
        own_draft=True,
        check=check,
    )
)
