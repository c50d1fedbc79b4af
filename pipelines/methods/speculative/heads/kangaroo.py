"""Kangaroo exits early twice: a draft step runs only the target's first layers, and a chain ends at low confidence.

The expander is that of any draft model, in `pipelines/speculative/drafters/draft_model.py`. The model is in
`platform/models/draft/kangaroo.py`.
"""

from dataclasses import dataclass

from outrider.pipelines.registry.requirements import Requirements, draft_head
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.trees.chain import ChainOptions, make_chain_drafter, min_confidence_option
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(ChainOptions):
    """The options of `kangaroo`."""

    draft_length: int = option(6, "The most tokens drafted in a round", low=1, high=256, search=(1, 10))
    min_confidence: float = min_confidence_option(0.6)


register_speculative(
    name="kangaroo",
    summary="The target's first layers and a trained adapter draft a chain, until their confidence is low.",
    paper="Liu et al., Kangaroo: Lossless Self-Speculative Decoding via Double Early Exiting",
    deviations="The drafter has its own copy of the first layers, which may be quantised or on another device. The "
    "target therefore runs those layers again when it verifies.",
    options=Options,
    drafter=make_chain_drafter,
    requires=Requirements(draft_head("outrider.platform.models.draft.kangaroo:KangarooHead")),
)
