"""Medusa: each of several heads guesses one place further on, and their best tokens fill a tree of a fixed shape."""

from typing import TYPE_CHECKING

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    Requirements,
    draft_head,
)
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.trees.ranked import RankedTreeOptions, make_ranked_tree_drafter

if TYPE_CHECKING:
    pass


register(
    SpeculativeMethod(
        name="medusa",
        aliases=("blockwise-parallel",),
        summary="Heads on the target's last state each guess one place further on, and fill a tree.",
        paper="Cai et al., Medusa; after Stern et al., Blockwise Parallel Decoding",
        deviations="The tree is grown from assumed hit rates, unless one is given. There is no typical acceptance, which "
        "is lossy. Stern et al. draft a chain, which is the method speculative with these heads.",
        options=RankedTreeOptions,
        drafter=make_ranked_tree_drafter,
        requires=Requirements(draft_head("outrider.platform.models.draft.medusa:MedusaHead")),
    )
)
