"""Token Recycling: remember the target's top successors of each token, and draft a tree from that table."""

from outrider.pipelines.registry.requirements import Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.retrieval.token_recycling import TokenRecyclingDrafter, TokenRecyclingOptions

register_speculative(
    name="token-recycling",
    summary="Drafts a tree from the successors that the target last predicted for each token.",
    paper="Luo et al., Turning Trash into Treasure",
    deviations="A tree of under 80 nodes is the likeliest part of the paper's template, by an assumed hit rate for "
    "each rank. The table starts empty, as it does in Spec-Bench, and learns from all the requests of one `LLM`.",
    options=TokenRecyclingOptions,
    drafter=TokenRecyclingDrafter,
    requires=Requirements(replay="none"),
)
