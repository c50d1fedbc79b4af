"""Hydra: Medusa's tree, from heads that also read the tokens drafted above each node."""

from outrider.pipelines.registry.method import Method, register
from outrider.pipelines.speculative.trees.ranked import RankedTreeOptions, make_ranked_tree_drafter

register(
    Method(
        name="hydra",
        summary="Medusa's heads, each of which also reads the tokens drafted before it.",
        paper="Ankner et al., Hydra: Sequentially-Dependent Draft Heads for Medusa Decoding",
        deviations="The tree is grown from assumed hit rates, unless one is given. There is no typical acceptance, which "
        "is lossy.",
        options=RankedTreeOptions,
        drafter=make_ranked_tree_drafter,
        draft_model="required",
        head="outrider.platform.models.draft.hydra:HydraHead",
    )
)
