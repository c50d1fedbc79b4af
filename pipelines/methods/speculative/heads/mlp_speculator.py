"""The MLP speculator: a small recurrent network drafts token by token from the target's final hidden state.

The expander is in `pipelines/speculative/drafters/multi_head.py`, and the model in
`platform/models/draft/mlp_speculator.py`.
"""

from dataclasses import dataclass
from functools import partial

from outrider.pipelines.registry.requirements import Requirements, draft_head
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.tree import Node, best_nodes
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `mlp-speculator`."""

    candidates: int = option(2, "How many chains are drafted. The paper uses 5", low=1, high=64, search=(1, 6))
    draft_length: int = option(3, "The length of each chain, up to the number of stages", low=1, high=64, search=(1, 5))


def grow_beam(options: Options, root: Node, history: History) -> Growth:
    """Grows the tree by beam search. Chains with a common prefix share its nodes."""
    beam = [root]
    for _ in range(min(options.draft_length, history.max_depth)):
        yield beam
        if not (children := [child for node in beam for child in node.children.values()]):
            break
        beam = best_nodes(children, options.candidates)
    return list(dict.fromkeys(node for tip in beam for node in root.match_path(tip.path)))[: history.max_nodes]


register_speculative(
    name="mlp-speculator",
    summary="A small recurrent network drafts from the target's final hidden state and its own earlier draft tokens.",
    paper="Wertheimer et al., Accelerating Production LLMs with Combined Token/Embedding Speculators",
    deviations="The candidates come from a beam search, not from a full tree that is pruned at the end.",
    options=Options,
    drafter=lambda options, context: TreeDrafter(context, partial(grow_beam, options), options.candidates),
    requires=Requirements(draft_head("outrider.platform.models.draft.mlp_speculator:MlpSpeculatorHead")),
)
