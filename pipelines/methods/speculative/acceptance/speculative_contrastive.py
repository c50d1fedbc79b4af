"""Speculative contrastive decoding: the drafter is also the amateur whose log-probabilities are subtracted.

Among the tokens that the target finds plausible, a token's score is (1 + beta) log p - beta log q. Drafts are
accepted by rejection sampling against the distribution of those scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    DRAFT_MODEL,
    Requirements,
)
from outrider.pipelines.registry.speculative import SpeculativeMethod
from outrider.pipelines.speculative.acceptance.rejection import DRAFT_TOP_K, rejection_sample_children
from outrider.pipelines.speculative.acceptance.rule import AcceptanceRule
from outrider.pipelines.speculative.acceptance.verified import Verified, sampling_probs
from outrider.pipelines.speculative.draft_sampling import ConfidingDrafter
from outrider.pipelines.speculative.drafter import History, Needs
from outrider.pipelines.speculative.drafters.tree_drafter import Growth
from outrider.pipelines.speculative.rng import FloatArray
from outrider.pipelines.speculative.tree import Node, TokenProbs, Tree
from outrider.pipelines.speculative.trees.chain import ChainOptions, grow_chain
from outrider.platform.core.segments import Readout, SamplingMetadata
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(ChainOptions):
    alpha: float = option(
        0.1, "A plausible token has this share of the likeliest's probability", low=0.001, high=1, search=(0.05, 0.5)
    )
    beta: float = option(0.5, "The weight of the contrast", low=0, high=10, search=(0.1, 1.0))


def chain_with_last_guesses(options: Options, root: Node, history: History) -> Growth:
    """The token after a wholly accepted chain needs the amateur too."""
    nodes = yield from grow_chain(options, root, history)
    if nodes:
        yield nodes[-1:]
    return nodes


def contrast(options: Options, expert: FloatArray, amateur: TokenProbs) -> FloatArray:
    """As logits. A token that the amateur did not name is taken to be as likely as the last that it did."""
    plausible = np.flatnonzero(expert >= options.alpha * expert.max())
    least = min(amateur.values())
    q = [amateur.get(token, least) for token in plausible.tolist()]
    scores = np.full(len(expert), -np.inf)
    scores[plausible] = (1 + options.beta) * np.log(expert[plausible]) - options.beta * np.log(q)
    return scores


def sample_contrast(
    options: Options, tree: Tree, readout: Readout, draws: Sequence[SamplingMetadata]
) -> tuple[list[int], int]:
    verified, rows = Verified(tree, readout, draws), [0]
    while (row := rows[-1]) in tree.next_token_probs and verified.target_token(row) >= 0:
        scores = contrast(options, verified.untempered_probs(row), tree.next_token_probs[row])
        token = rejection_sample_children(verified, row, sampling_probs(scores, replace(draws[row], adjustments=None)))
        if (child := verified.children(row).get(token)) is None or child not in tree.next_token_probs:
            return rows, token
        rows.append(child)
    return rows, verified.target_token(row)


register(
    SpeculativeMethod(
        name="speculative-contrastive",
        summary="Contrastive decoding, whose amateur model drafts for it too.",
        paper="Yuan et al., Speculative Contrastive Decoding",
        deviations=f"Only the improved form of the contrast is built. The amateur is known by its best {DRAFT_TOP_K} tokens, "
        "which caps the gain of any other. Where nothing is drafted the token is the target's own: a reply's first, "
        "and its last if that takes a pass to itself.",
        options=Options,
        drafter=lambda options, resources: ConfidingDrafter(resources, partial(chain_with_last_guesses, options)),
        rule=lambda options: AcceptanceRule(partial(sample_contrast, options), "lossy", Needs(logits=True)),
        requires=Requirements(DRAFT_MODEL),
    )
)
