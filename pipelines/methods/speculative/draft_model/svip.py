"""SVIP: the drafter's entropy bounds the chance of acceptance, so a chain ends where that entropy is high."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    DRAFT_MODEL_OR_HEAD,
    Requirements,
)
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.acceptance.rejection import DRAFT_TOP_K
from outrider.pipelines.speculative.draft_sampling import (
    ChainRule,
    chosen_rule,
    drafter_for,
    rule_option,
)
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth
from outrider.pipelines.speculative.tree import Node
from outrider.platform.settings.schema import Checked, option


@dataclass(frozen=True)
class Options(Checked):
    max_entropy: float = option(
        1.5, "In nats. End after a token drawn with more; the authors' limit is 0.6", low=0, search=(0.3, 3.0)
    )
    draft_length: int = option(8, "The most tokens drafted in a round", low=1, high=256, search=(4, 16))
    rule: ChainRule = rule_option()


def entropy(chances: Iterable[float]) -> float:
    """What the chances leave over counts as one more outcome."""
    outcomes = list(chances)
    return -sum(chance * math.log(chance) for chance in (*outcomes, 1 - sum(outcomes)) if chance > 0)


def chain_while_sure(options: Options, root: Node, history: History) -> Growth:
    chain = [root]
    while (tip := chain[-1]).depth < min(options.draft_length, history.max_depth):
        yield [tip]
        if not tip.children:
            break
        chain.append(next(iter(tip.children.values())))
        chances = (
            tip.next_token_probs.values() if tip.next_token_probs else [child.chance for child in tip.children.values()]
        )
        if entropy(chances) > options.max_entropy:
            break
    return chain[1:]


def drafter(options: Options, resources: DrafterContext) -> Drafter:
    siblings = DRAFT_TOP_K if options.rule == "match" else 1  # a drafter that samples keeps its guesses anyway
    return drafter_for(options.rule, resources, partial(chain_while_sure, options), siblings)


register(
    SpeculativeMethod(
        name="svip",
        summary="A small model drafts a chain, until its own entropy says that a rejection is likely.",
        paper="Zhang et al., Draft Model Knows When to Stop: Self-Verification Speculative Decoding",
        deviations=f"The entropy is that of the best {DRAFT_TOP_K} guesses and their remainder. Under `rule=match` above "
        "temperature 0 it is that of the noisy scores. `rule=rejection` is the paper's.",
        options=Options,
        drafter=drafter,
        rule=chosen_rule,
        requires=Requirements(DRAFT_MODEL_OR_HEAD),
    )
)
