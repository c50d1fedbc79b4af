"""Hydra: Medusa's tree, from heads that also read the tokens drafted above each node."""

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import Requirements, draft_head
from outrider.pipelines.registry.speculative import SpeculativeMethod
from outrider.pipelines.speculative.trees.ranked import RankedTreeOptions, make_ranked_tree_drafter

register(
    SpeculativeMethod(
        name="hydra",
        summary="Medusa's heads, each of which also reads the tokens drafted before it.",
        paper="Ankner et al., Hydra: Sequentially-Dependent Draft Heads for Medusa Decoding",
        deviations="The tree is grown from assumed hit rates, unless one is given. There is no typical acceptance, which "
        "is lossy.",
        options=RankedTreeOptions,
        drafter=make_ranked_tree_drafter,
        requires=Requirements(draft_head("outrider.platform.models.draft.hydra:HydraHead")),
    )
)
