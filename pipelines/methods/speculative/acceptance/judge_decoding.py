"""Judge decoding: a draft token that differs from the target's is still accepted if a classifier approves of it.

The classifier is linear, and reads the target's final hidden state at the draft token.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.acceptance.rule import AcceptanceRule, Accepted, AcceptFunction
from outrider.pipelines.speculative.acceptance.verified import Verified, on_verified
from outrider.pipelines.speculative.drafter import Needs
from outrider.pipelines.speculative.trees.chain import ChainOptions, make_chain_drafter
from outrider.platform.core.errors import InputError
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint
    from outrider.platform.models.predictors.token_critic import TokenCritic

NAME = "judge-decoding"


@dataclass(frozen=True)
class Options(ChainOptions):
    """The options of `judge-decoding`."""

    draft_length: int = option(6, "The most tokens drafted in a round", low=1, high=256, search=(3, 12))
    threshold: float = option(
        0.5, "Accept a draft token if the judge's probability for it is above this", low=0, high=1, search=(0.3, 0.95)
    )
    predictor: str | None = option(None, f"The folder of the judge that `outrider train {NAME}` wrote")


def load_rule(options: Options, target: "Checkpoint") -> AcceptFunction:
    from outrider.platform.models.predictors.token_critic import TokenCritic  # imports torch

    if not options.predictor:
        raise InputError(f"{NAME} needs a judge. Make one with `outrider train {NAME}`, and set predictor to it.")
    return on_verified(partial(accept_if_approved, TokenCritic(options.predictor, NAME, target), options.threshold))


def accept_if_approved(judge: "TokenCritic", threshold: float, verified: Verified) -> Accepted:
    assert verified.readout.hidden_states is not None
    states = verified.readout.hidden_states.numpy(force=True)

    def choose(row: int) -> int:
        [(token, child)] = verified.children(row).items()
        if token != verified.target_token(row) and judge(states[child]) > threshold and verified.allows(row, token):
            verified.tree.count("waved_through")
            return token
        return verified.target_token(row)

    return verified.descend(choose)


def rule(options: Options) -> AcceptanceRule:
    needs = Needs(logits=True, hidden_states=True)
    return AcceptanceRule(exactness="lossy", needs=needs, chains_only=True, load=partial(load_rule, options))


register_speculative(
    name=NAME,
    summary="Accepts a draft model's token if the target sampled it too, or if a classifier on the target's hidden "
    "state approves of it.",
    paper="Bachmann et al., Judge Decoding: Faster Speculative Sampling Requires Going Beyond Model Alignment",
    deviations="The paper's judge learns from answers whose errors people marked. This judge learns from the target's "
    "own labels: a token is harmless if the target's text stays about as likely after it. A token that the request's "
    "filters exclude is never accepted.",
    options=Options,
    drafter=make_chain_drafter,
    rule=rule,
    requires=Requirements(DRAFT_MODEL_OR_HEAD),
    shares_rule=True,
)
