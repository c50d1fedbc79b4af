"""SVIP: the drafter's entropy bounds the acceptance rate, so a chain ends where that entropy is high."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.acceptance.rule import rule_option
from outrider.pipelines.speculative.draft_sampling import DRAFT_TOP_K
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.tree import Node
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    """The options of `svip`."""

    max_entropy: float = option(
        1.5, "End the chain once the entropy exceeds this, in nats. The authors use 0.6", low=0, search=(0.3, 3.0)
    )
    draft_length: int = option(8, "The most tokens drafted in a round", low=1, high=256, search=(4, 16))
    rule: str = rule_option()


def entropy(probs: Iterable[float]) -> float:
    """The entropy in nats. Whatever the probabilities leave of 1 counts as one more outcome."""
    outcomes = list(probs)
    return -sum(prob * math.log(prob) for prob in (*outcomes, 1 - sum(outcomes)) if prob > 0)


def grow_while_entropy_is_low(options: Options, root: Node, history: History) -> Growth:
    chain = [root]
    while (tip := chain[-1]).depth < min(options.draft_length, history.max_depth):
        yield [tip]
        if not tip.children:
            break
        chain.append(next(iter(tip.children.values())))
        probs = tip.next_token_probs or {token: child.chance for token, child in tip.children.items()}
        if entropy(probs.values()) > options.max_entropy:
            break
    return chain[1:]


def drafter(options: Options, context: DrafterContext) -> Drafter:
    # The entropy needs the top-k. A node that samples its child has that in `next_token_probs` anyway.
    num_candidates = 1 if context.draft_sampler.samples else DRAFT_TOP_K
    return TreeDrafter(context, partial(grow_while_entropy_is_low, options), num_candidates)


register_speculative(
    name="svip",
    summary="A draft model drafts a chain until its own entropy indicates that a rejection is likely.",
    paper="Zhang et al., Draft Model Knows When to Stop: Self-Verification Speculative Decoding",
    deviations=f"The entropy covers the drafter's {DRAFT_TOP_K} likeliest tokens, and their remainder as one outcome. "
    "With `rule=match` above temperature 0, it is the entropy of the scores after noise. The paper's rule is "
    "`rule=rejection`.",
    options=Options,
    drafter=drafter,
    requires=Requirements(DRAFT_MODEL_OR_HEAD),
)
