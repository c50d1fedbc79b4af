"""SpecDec++: a head on the draft model predicts each token's acceptance, and the chain ends once a rejection is likely.

The head reads a token's own hidden state, which is computed only when that token is expanded. So a chain ends one token
after the doubtful one.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from outrider.pipelines.registry.requirements import DRAFT_MODEL, DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.acceptance.rule import rule_option
from outrider.pipelines.speculative.drafter import Drafter, DrafterContext, History
from outrider.pipelines.speculative.drafters.draft_model import DraftModelExpander
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.tree import Node
from outrider.platform.settings.schema import Checked, option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint
    from outrider.platform.models.predictors.token_critic import TokenCritic

NAME = "specdec-plus-plus"


@dataclass(frozen=True)
class Options(Checked):
    """The options of `specdec-plus-plus`."""

    threshold: float = option(
        0.7, "End the chain once the probability of a rejection in it is above this", low=0, high=1, search=(0.3, 0.95)
    )
    draft_length: int = option(8, "The most tokens drafted in a round", low=1, high=256, search=(4, 16))
    predictor: str | None = option(None, f"The folder of the head that `outrider train {NAME}` wrote")
    rule: str = rule_option()


def open_critic(options: Options, target: "Checkpoint") -> "TokenCritic | None":
    from outrider.platform.models.predictors.token_critic import TokenCritic  # imports torch

    return TokenCritic(options.predictor, NAME, target) if options.predictor else None


def grow_until_rejection(options: Options, critic: "TokenCritic | None", root: Node, history: History) -> Growth:
    tip, survival = root, 1.0
    while tip.depth < min(options.draft_length, history.max_depth) and 1 - survival <= options.threshold:
        yield [tip]
        if not tip.children:
            break
        if critic and tip.depth and tip.hidden_state is not None:  # None if a grammar forced the next token
            survival *= critic(tip.hidden_state)
        (tip,) = tip.children.values()
        survival = survival if critic else tip.value
    return list(root.descendants())


def drafter(options: Options, context: DrafterContext) -> Drafter:
    from outrider.platform.checkpoints.checkpoint import Checkpoint

    config, model = context.config, context.draft_model
    if not (options.predictor and config and model):
        return TreeDrafter(context, partial(grow_until_rejection, options, None), 1)
    critic = open_critic(options, Checkpoint(config.model_source))
    assert critic and config.draft
    critic.check_input_model(Checkpoint(config.draft_source))
    expander = DraftModelExpander(model, context.vocab_size)
    expander.return_hidden_states = True
    return TreeDrafter(expander, partial(grow_until_rejection, options, critic), 1, context.draft_sampler)


register_speculative(
    name=NAME,
    summary="A draft model drafts a chain until a head on that model predicts a rejection.",
    paper="Huang et al., SpecDec++: Boosting Speculative Decoding via Adaptive Candidate Lengths",
    deviations="With no `predictor`, the drafter's confidence takes the place of the head. The head learns whether "
    "the draft model's top token after the target's text was the target's token, whereas the paper mixes the two "
    "models' tokens and learns min(1, p/q). The paper's rule is `rule=rejection`.",
    options=Options,
    drafter=drafter,
    check=open_critic,
    requires=lambda options: (
        Requirements(DRAFT_MODEL, replay="none") if options.predictor else Requirements(DRAFT_MODEL_OR_HEAD)
    ),
)
