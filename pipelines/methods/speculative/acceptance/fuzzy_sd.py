"""Fuzzy speculative decoding: where the two models' distributions are close, the drafter's token is simply kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    DRAFT_MODEL_OR_HEAD,
    Requirements,
)
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.acceptance.rejection import DRAFT_TOP_K, rejection_sample_children
from outrider.pipelines.speculative.acceptance.rule import AcceptanceRule
from outrider.pipelines.speculative.acceptance.verified import Verified
from outrider.pipelines.speculative.draft_sampling import (
    ConfidingDrafter,
)
from outrider.pipelines.speculative.drafter import Needs
from outrider.pipelines.speculative.rng import FloatArray
from outrider.pipelines.speculative.tree import TokenProbs, Tree
from outrider.pipelines.speculative.trees.chain import ChainOptions, grow_chain
from outrider.platform.core.segments import Readout, SamplingMetadata
from outrider.platform.settings.schema import option

Divergence = Literal["js", "kl", "tv"]
_FLOOR = 1e-12


@dataclass(frozen=True)
class Options(ChainOptions):
    draft_length: int = option(6, "The most tokens drafted in a round", low=1, high=256, search=(3, 12))
    divergence: Divergence = option("js", "Jensen-Shannon, Kullback-Leibler or total variation. The first two in nats")
    threshold: float = option(0.1, "Keep a token where the divergence is less than this", low=0, search=(0.01, 0.4))


def divergence(kind: Divergence, target: FloatArray, draft: TokenProbs) -> float:
    """Over the drafter's guesses, and all other tokens as one."""
    own = np.array([target[list(draft)], list(draft.values())])
    p, q = np.column_stack((own, 1 - own.sum(1))).clip(_FLOOR)
    if kind == "tv":
        return float(np.abs(p - q).sum() / 2)
    middle = (p + q) / 2
    return max(0.0, float(p @ np.log(p / q) if kind == "kl" else (p @ np.log(p / middle) + q @ np.log(q / middle)) / 2))


def keep_if_close(
    options: Options, tree: Tree, readout: Readout, draws: Sequence[SamplingMetadata]
) -> tuple[list[int], int]:
    verified = Verified(tree, readout, draws)

    def choose(row: int) -> int:
        token = next(iter(verified.children(row)))
        gap = divergence(
            options.divergence, verified.untempered_probs(row), tree.next_token_probs.get(row) or {token: 1.0}
        )
        if gap < options.threshold and verified.allows(row, token):
            tree.count("waved_through")
            return token
        return (
            rejection_sample_children(verified, row, verified.target(row))
            if draws[row].temperature
            else verified.target_token(row)
        )

    return verified.descend(choose)


register(
    SpeculativeMethod(
        name="fuzzy-sd",
        summary="Keeps a small model's token wherever its distribution is close to the target's.",
        paper="Holsman et al., Fuzzy Speculative Decoding for a Tunable Accuracy-Runtime Tradeoff",
        deviations=f"The divergence is over the drafter's best {DRAFT_TOP_K} tokens and their remainder. Above the threshold "
        "a token goes to rejection sampling, which gives the same distribution as the paper's fresh draw and keeps "
        "more. A token that the request's filters exclude is never kept.",
        options=Options,
        drafter=lambda options, resources: ConfidingDrafter(resources, partial(grow_chain, options)),
        rule=lambda options: AcceptanceRule(partial(keep_if_close, options), "lossy", Needs(logits=True)),
        requires=Requirements(DRAFT_MODEL_OR_HEAD),
    )
)
