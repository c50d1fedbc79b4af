"""Kangaroo exits early twice: a draft step runs only the target's first layers, and a chain ends at low confidence.

The expander is that of any draft model, in `pipelines/speculative/drafters/draft_model.py`. The model is in
`platform/models/draft/kangaroo.py`.
"""

from dataclasses import dataclass
from functools import partial

from outrider.pipelines.registry.requirements import Requirements, draft_head
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafters.tree_drafter import TreeDrafter
from outrider.pipelines.speculative.trees.chain import ChainOptions, grow_chain
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(ChainOptions):
    """The options of `kangaroo`."""

    draft_length: int = option(6, "The most tokens drafted in a round", low=1, high=256, search=(1, 10))
    min_confidence: float = option(
        0.6, "End the chain after a token whose confidence is below this", low=0, high=1, search=(0, 0.8)
    )


register_speculative(
    name="kangaroo",
    summary="The target's first layers and a trained adapter draft a chain, until their confidence is low.",
    paper="Liu et al., Kangaroo: Lossless Self-Speculative Decoding via Double Early Exiting",
    deviations="The drafter has its own copy of the first layers, which may be quantised or on another device. The "
    "target therefore runs those layers again when it verifies.",
    options=Options,
    drafter=lambda options, context: TreeDrafter(context, partial(grow_chain, options), num_candidates=1),
    requires=Requirements(draft_head("outrider.platform.models.draft.kangaroo:KangarooHead")),
)
