"""Hydra: Medusa's tree, from heads that also read the draft tokens above each node.

The expander is in `pipelines/speculative/drafters/multi_head.py`, and the heads in `platform/models/draft/hydra.py`.
"""

from outrider.pipelines.registry.requirements import Requirements, draft_head
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.trees.ranked import RankedTreeOptions, make_ranked_tree_drafter

register_speculative(
    name="hydra",
    summary="Heads like Medusa's fill a tree, and each head also reads the tokens drafted before its position.",
    paper="Ankner et al., Hydra: Sequentially-Dependent Draft Heads for Medusa Decoding",
    deviations="Unless `tree` is given, the tree is built from an assumed hit rate for each rank. Typical acceptance, "
    "which is lossy, is not implemented.",
    options=RankedTreeOptions,
    drafter=make_ranked_tree_drafter,
    requires=Requirements(draft_head("outrider.platform.models.draft.hydra:HydraHead")),
)
