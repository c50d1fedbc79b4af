"""Medusa: each of several heads predicts one position further ahead, and their top tokens fill a fixed tree.

The expander is in `pipelines/speculative/drafters/multi_head.py`, and the model in `platform/models/draft/medusa.py`.
"""

from outrider.pipelines.registry.requirements import Requirements, draft_head
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.trees.ranked import RankedTreeOptions, make_ranked_tree_drafter

register_speculative(
    name="medusa",
    aliases=("blockwise-parallel",),
    summary="Heads on the target's final hidden state each predict one position further ahead, and fill a tree.",
    paper="Cai et al., Medusa; after Stern et al., Blockwise Parallel Decoding",
    deviations="Unless `tree` is given, the tree is built from an assumed hit rate for each rank. Typical acceptance, "
    "which is lossy, is not implemented. Stern et al. draft a chain, which the method `speculative` does with these "
    "heads.",
    options=RankedTreeOptions,
    drafter=make_ranked_tree_drafter,
    requires=Requirements(draft_head("outrider.platform.models.draft.medusa:MedusaHead")),
)
