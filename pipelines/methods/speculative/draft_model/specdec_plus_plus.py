"""SpecDec++: a head on the draft model gives each token's chance, and a chain ends once a rejection is likely.

The head reads a token's own state, which comes with the guesses after it. So a chain ends one token past the doubt.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    DRAFT_MODEL,
    DRAFT_MODEL_OR_HEAD,
    Requirements,
)
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.draft_sampling import (
    ChainRule,
    chosen_rule,
    drafter_for,
    rule_option,
)
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History
from outrider.pipelines.speculative.drafters.draft_model import DraftModelExpander
from outrider.pipelines.speculative.drafters.tree_drafter import Growth
from outrider.pipelines.speculative.tree import Node
from outrider.platform.settings.schema import Checked, option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint
    from outrider.platform.models.predictors.token_critic import TokenCritic

NAME = "specdec-plus-plus"


@dataclass(frozen=True)
class Options(Checked):
    threshold: float = option(0.7, "End once a rejection is likelier than this", low=0, high=1, search=(0.3, 0.95))
    draft_length: int = option(8, "The most tokens drafted in a round", low=1, high=256, search=(4, 16))
    predictor: str | None = option(None, f"What `outrider train {NAME}` wrote")
    rule: ChainRule = rule_option()


def open_critic(options: Options, target: "Checkpoint") -> "TokenCritic | None":
    from outrider.platform.models.predictors.token_critic import (
        TokenCritic,  # torch, which listing the methods does not need
    )

    return TokenCritic(options.predictor, NAME, target) if options.predictor else None


def chain_until_doubt(options: Options, critic: "TokenCritic | None", root: Node, history: History) -> Growth:
    tip, survival = root, 1.0
    while tip.depth < min(options.draft_length, history.max_depth) and 1 - survival <= options.threshold:
        yield [tip]
        if not tip.children:
            break
        if critic and tip.depth and tip.hidden_state is not None:  # it has none where a grammar forces the next token
            survival *= critic(tip.hidden_state)
        (tip,) = tip.children.values()
        survival = survival if critic else tip.value
    return list(root.descendants())


def drafter(options: Options, resources: DrafterContext) -> Drafter:
    from outrider.platform.checkpoints.checkpoint import Checkpoint

    config, model = resources.config, resources.draft_model
    if not (options.predictor and config and model):
        return drafter_for(options.rule, resources, partial(chain_until_doubt, options, None))
    critic = open_critic(options, Checkpoint(config.model_source))
    assert critic and config.draft
    critic.check_input_model(Checkpoint(config.draft_source))
    guesser = DraftModelExpander(model, resources.vocab_size)
    guesser.return_hidden_states = True
    return drafter_for(options.rule, guesser, partial(chain_until_doubt, options, critic))


register(
    SpeculativeMethod(
        name=NAME,
        summary="A small model drafts a chain, until a head on it predicts that some token will be rejected.",
        paper="Huang et al., SpecDec++: Boosting Speculative Decoding via Adaptive Candidate Lengths",
        deviations="With no `predictor`, the drafter's confidence stands in for the head. The head learns whether each "
        "guess after the target's own text was the target's token, where the paper mixes the two models' tokens and "
        "learns min(1, p/q). `rule=rejection` is the paper's.",
        options=Options,
        drafter=drafter,
        check=open_critic,
        rule=chosen_rule,
        requires=lambda options: (
            Requirements(DRAFT_MODEL, replay="none") if options.predictor else Requirements(DRAFT_MODEL_OR_HEAD)
        ),
    )
)
