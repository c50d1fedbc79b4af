"""Speculative contrastive decoding: the draft model is also the amateur, whose log-probabilities are subtracted.

Among the tokens that the target finds plausible, a token's score is (1 + beta) log p - beta log q. Drafts are accepted
by rejection sampling against the softmax of those scores.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from outrider.pipelines.registry.requirements import DRAFT_MODEL, Requirements
from outrider.pipelines.registry.speculative import register_speculative
from outrider.pipelines.speculative.acceptance.rejection import rejection_sample_children
from outrider.pipelines.speculative.acceptance.rule import Accepted
from outrider.pipelines.speculative.acceptance.verified import Verified, sampling_probs, sampling_rule
from outrider.pipelines.speculative.draft_sampling import DRAFT_TOP_K, SAMPLED_WITH_PROBS
from outrider.pipelines.speculative.drafter import History
from outrider.pipelines.speculative.drafters.tree_drafter import Growth, TreeDrafter
from outrider.pipelines.speculative.rng import FloatArray
from outrider.pipelines.speculative.tree import Node, TokenProbs
from outrider.pipelines.speculative.trees.chain import ChainOptions, grow_chain
from outrider.platform.settings.schema import option


@dataclass(frozen=True)
class Options(ChainOptions):
    """The options of `speculative-contrastive`."""

    alpha: float = option(
        0.1, "A plausible token has at least this share of the top probability", low=0.001, high=1, search=(0.05, 0.5)
    )
    beta: float = option(0.5, "The weight of the contrast", low=0, high=10, search=(0.1, 1.0))


def grow_chain_and_expand_tip(options: Options, root: Node, history: History) -> Growth:
    """Also expands the last node, since the token after a fully accepted chain needs the amateur's probabilities."""
    nodes = yield from grow_chain(options, root, history)
    if nodes:
        yield nodes[-1:]
    return nodes


def contrast(options: Options, expert: FloatArray, amateur: TokenProbs) -> FloatArray:
    """The scores, as logits. A token outside the amateur's top-k is given the lowest probability within it."""
    plausible = np.flatnonzero(expert >= options.alpha * expert.max())
    least = min(amateur.values())
    q = [amateur.get(token, least) for token in plausible.tolist()]
    scores = np.full(len(expert), -np.inf)
    scores[plausible] = (1 + options.beta) * np.log(expert[plausible]) - options.beta * np.log(q)
    return scores


def sample_contrast(options: Options, verified: Verified) -> Accepted:
    tree, rows = verified.tree, [0]
    while (row := rows[-1]) in tree.next_token_probs and verified.target_token(row) >= 0:
        scores = contrast(options, verified.untempered_probs(row), tree.next_token_probs[row])
        p = sampling_probs(scores, replace(verified.sampling[row], adjustments=None))
        token = rejection_sample_children(verified, row, p)
        if (child := verified.children(row).get(token)) is None or child not in tree.next_token_probs:
            return rows, token
        rows.append(child)
    return rows, verified.target_token(row)


register_speculative(
    name="speculative-contrastive",
    summary="Contrastive decoding in which the amateur model is also the draft model.",
    paper="Yuan et al., Speculative Contrastive Decoding",
    deviations=f"Only the improved form of the contrast is built. Only the amateur's {DRAFT_TOP_K} likeliest tokens "
    "are known, which caps the score of any other token. Where nothing is drafted, the token is the target's own. "
    "That holds for a reply's first token, and for its last if that takes a pass of its own.",
    options=Options,
    drafter=lambda options, context: TreeDrafter(context, partial(grow_chain_and_expand_tip, options), 1),
    rule=lambda options: sampling_rule(partial(sample_contrast, options), "lossy", SAMPLED_WITH_PROBS),
    requires=Requirements(DRAFT_MODEL),
)
