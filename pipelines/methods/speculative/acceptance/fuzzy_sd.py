"""Fuzzy speculative decoding: a draft token is accepted wherever the two models' distributions are close."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from outrider.pipelines.registry.requirements import DRAFT_MODEL_OR_HEAD, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.acceptance.rejection import rejection_sample_children
from outrider.pipelines.speculative.acceptance.rule import AcceptanceRule, Accepted
from outrider.pipelines.speculative.acceptance.verified import Verified
from outrider.pipelines.speculative.draft_sampling import DRAFT_TOP_K, DraftSampler
from outrider.pipelines.speculative.drafter import Needs
from outrider.pipelines.speculative.rng import FloatArray
from outrider.pipelines.speculative.tree import TokenProbs, Tree
from outrider.pipelines.speculative.trees.chain import ChainOptions, make_chain_drafter
from outrider.platform.core.segments import Readout, SamplingMetadata
from outrider.platform.settings.schema import option

Divergence = Literal["js", "kl", "tv"]
_MIN_PROB = 1e-12


@dataclass(frozen=True)
class Options(ChainOptions):
    """The options of `fuzzy-sd`."""

    draft_length: int = option(6, "The most tokens drafted in a round", low=1, high=256, search=(3, 12))
    divergence: Divergence = option(
        "js", "Jensen-Shannon (`js`) or Kullback-Leibler (`kl`) divergence in nats, or total variation distance (`tv`)"
    )
    threshold: float = option(
        0.1, "Accept a draft token wherever the divergence is below this", low=0, search=(0.01, 0.4)
    )


def divergence(kind: Divergence, target: FloatArray, draft: TokenProbs) -> float:
    """The divergence over the drafter's top tokens, with all other tokens counted as one outcome."""
    own = np.array([target[list(draft)], list(draft.values())])
    p, q = np.column_stack((own, 1 - own.sum(1))).clip(_MIN_PROB)
    if kind == "tv":
        return float(np.abs(p - q).sum() / 2)
    middle = (p + q) / 2
    return max(0.0, float(p @ np.log(p / q) if kind == "kl" else (p @ np.log(p / middle) + q @ np.log(q / middle)) / 2))


def accept_if_close(options: Options, tree: Tree, readout: Readout, sampling: Sequence[SamplingMetadata]) -> Accepted:
    verified = Verified(tree, readout, sampling)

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
            if sampling[row].temperature
            else verified.target_token(row)
        )

    return verified.descend(choose)


def rule(options: Options) -> AcceptanceRule:
    sampler = DraftSampler(samples=True, sends_probs=True)
    return AcceptanceRule(partial(accept_if_close, options), "lossy", Needs(logits=True), sampler)


register_speculative(
    name="fuzzy-sd",
    summary="Accepts a draft model's token wherever that model's distribution is close to the target's.",
    paper="Holsman et al., Fuzzy Speculative Decoding for a Tunable Accuracy-Runtime Tradeoff",
    deviations=f"The divergence covers the drafter's {DRAFT_TOP_K} likeliest tokens, and their remainder as one "
    "outcome. Above the threshold a token goes to rejection sampling, which gives the same distribution as the "
    "paper's fresh sample and accepts more. A token that the request's filters exclude is never accepted.",
    options=Options,
    drafter=make_chain_drafter,
    rule=rule,
    requires=Requirements(DRAFT_MODEL_OR_HEAD),
    shares_rule=True,
)
