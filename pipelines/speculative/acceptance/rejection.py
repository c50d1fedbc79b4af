"""Rejection sampling, the classic acceptance rule. It keeps the target's distribution, but not the target's tokens."""

from collections.abc import Sequence

from outrider.pipelines.speculative.acceptance.rule import AcceptanceRule, Accepted
from outrider.pipelines.speculative.acceptance.verified import Verified, residual_probs
from outrider.pipelines.speculative.draft_sampling import SAMPLED_TOKENS
from outrider.pipelines.speculative.drafter import Needs
from outrider.pipelines.speculative.rng import FloatArray
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.core.segments import Readout, SamplingMetadata


def rejection_sampling(tree: Tree, readout: Readout, sampling: Sequence[SamplingMetadata]) -> Accepted:
    """Judges a draft token by token. The draft is a chain, or a tree whose siblings were sampled without replacement."""
    verified = Verified(tree, readout, sampling)
    return verified.descend(lambda row: rejection_sample_children(verified, row, verified.target(row)))


def rejection_sample_children(verified: Verified, row: int, p: FloatArray) -> int:
    """Samples from `p`. Each child in turn is accepted with probability p/q, or else p becomes the residual p - q."""
    for token, child in verified.children(row).items():
        q = verified.odds(child)
        if verified.dice.flip(p[token] / q[token]):
            return token
        if (residual := residual_probs(p, q)).any():  # only rounding can leave the residual empty
            p = residual / residual.sum()
    return verified.dice.pick(p)


REJECTION_SAMPLING = AcceptanceRule(rejection_sampling, "same-distribution", Needs(logits=True), SAMPLED_TOKENS)
