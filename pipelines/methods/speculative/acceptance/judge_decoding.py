"""Judge decoding: a draft token that the target did not draw is kept all the same, if a classifier approves of it.

The classifier is linear, and reads the target's final state at that token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from outrider.pipelines.engine.loop_context import LoopContext
from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    DRAFT_MODEL_OR_HEAD,
    Requirements,
)
from outrider.pipelines.registry.speculative import SpeculativeMethod
from outrider.pipelines.speculative.acceptance.rule import AcceptanceRule, accept_exact_match
from outrider.pipelines.speculative.acceptance.verified import Verified
from outrider.pipelines.speculative.drafter import Needs
from outrider.pipelines.speculative.drafters.tree_drafter import TreeDrafter
from outrider.pipelines.speculative.loops.sequential import SequentialLoop
from outrider.pipelines.speculative.tree import Tree
from outrider.pipelines.speculative.trees.chain import ChainOptions, grow_chain
from outrider.platform.core.errors import InputError
from outrider.platform.core.segments import Readout, SamplingMetadata
from outrider.platform.settings.schema import option

if TYPE_CHECKING:
    from outrider.platform.checkpoints.checkpoint import Checkpoint
    from outrider.platform.models.predictors.token_critic import TokenCritic

NAME = "judge-decoding"


@dataclass(frozen=True)
class Options(ChainOptions):
    draft_length: int = option(6, "The most tokens drafted in a round", low=1, high=256, search=(3, 12))
    threshold: float = option(0.5, "Keep a token if the judge is surer than this", low=0, high=1, search=(0.3, 0.95))
    predictor: str | None = option(None, f"The judge, which `outrider train {NAME}` wrote")


def open_judge(options: Options, target: "Checkpoint") -> "TokenCritic":
    from outrider.platform.models.predictors.token_critic import (
        TokenCritic,  # torch, which listing the methods does not need
    )

    if not options.predictor:
        raise InputError(f"{NAME} needs a judge. Make one with `outrider train {NAME}`, and set predictor to it.")
    return TokenCritic(options.predictor, NAME, target)


def keep_if_approved(
    judge: "TokenCritic", threshold: float, tree: Tree, readout: Readout, draws: Sequence[SamplingMetadata]
) -> tuple[list[int], int]:
    assert readout.hidden_states is not None
    verified, states = Verified(tree, readout, draws), readout.hidden_states.numpy(force=True)

    def choose(row: int) -> int:
        [(token, child)] = verified.children(row).items()
        if token != verified.target_token(row) and judge(states[child]) > threshold and verified.allows(row, token):
            tree.count("waved_through")
            return token
        return verified.target_token(row)

    return verified.descend(choose)


def make_loop(options: Options, cast: LoopContext) -> SequentialLoop:
    judge = open_judge(options, cast.checkpoint)
    rule = replace(cast.rule, accept=partial(keep_if_approved, judge, options.threshold))
    return SequentialLoop(replace(cast, rule=rule))


register(
    SpeculativeMethod(
        name=NAME,
        summary="Keeps a small model's token if the target drew it, or if a classifier on the target approves of it.",
        paper="Bachmann et al., Judge Decoding: Faster Speculative Sampling Requires Going Beyond Model Alignment",
        deviations="The paper's judge learns from answers whose errors people marked. This one is model-labelled: a token "
        "is harmless if it leaves the target's own text about as likely. A token that the request's filters exclude "
        "is never kept.",
        options=Options,
        drafter=lambda options, resources: TreeDrafter(resources, partial(grow_chain, options), num_candidates=1),
        loop=make_loop,
        check=open_judge,
        rule=AcceptanceRule(accept_exact_match, "lossy", Needs(logits=True, hidden_states=True)),
        requires=Requirements(DRAFT_MODEL_OR_HEAD),
    )
)
