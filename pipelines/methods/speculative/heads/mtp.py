"""Multi-token prediction: a layer that was trained with the target, and ships in its checkpoint, drafts a chain.

The expander is EAGLE's, in `pipelines/speculative/drafters/eagle.py`. The model is in `platform/models/draft/mtp.py`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from outrider.pipelines.registry.requirements import Requirements, draft_head
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.trees.chain import ChainRuleOptions, make_chain_drafter
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint


@dataclass(frozen=True)
class Options(ChainRuleOptions):
    """The options of `mtp`."""

    draft_length: int = option(3, "The most tokens drafted in a round", low=1, high=256, search=(1, 6))


def check(options: Options, target: "Checkpoint") -> None:
    from outrider.platform.models.draft.mtp import require_layout  # imports torch

    require_layout(target)


register_speculative(
    name="mtp",
    summary="The multi-token-prediction layer in the target's own checkpoint drafts a chain.",
    paper="DeepSeek-AI, DeepSeek-V3 Technical Report",
    deviations="The first MTP layer drafts at every depth, from its own normalised output. A checkpoint's further MTP "
    "layers are not used.",
    options=Options,
    drafter=make_chain_drafter,
    check=check,
    requires=Requirements(draft_head("outrider.platform.models.draft.mtp:MtpHead", in_target=True)),
)
