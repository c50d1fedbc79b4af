"""DFlash: a block diffusion drafter reads the target's hidden states, and drafts a whole chain in one forward pass.

The expander is in `pipelines/speculative/drafters/dflash.py`, and the model in `platform/models/draft/dflash.py`.
"""

from dataclasses import dataclass

from outrider.pipelines.registry.requirements import Requirements, draft_head
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.trees.chain import ChainRuleOptions, make_chain_drafter
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(ChainRuleOptions):
    """The options of `dflash`."""

    draft_length: int = option(15, "The most tokens of a block that are verified", low=1, high=255, search=(2, 15))


register_speculative(
    name="dflash",
    summary="A block diffusion drafter reads the target's hidden states, and fills a block of masks in one forward "
    "pass.",
    paper="Chen et al., DFlash: Block Diffusion for Flash Speculative Decoding",
    deviations="Above temperature 0 the masks are filled under the target's own noise, and not greedily. A block is "
    "always drafted at its trained size, and a smaller `draft_length` verifies only the start of it.",
    options=Options,
    drafter=make_chain_drafter,
    requires=Requirements(draft_head("outrider.platform.models.draft.dflash:DFlashHead")),
)
