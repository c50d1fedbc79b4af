"""Classic rejection sampling, for both sides. It keeps the target's distribution, but not its tokens.

A draft token is sampled from the drafter's best few guesses alone, so its whole distribution fits in a small message.
"""

from collections.abc import Sequence

import numpy as np

from outrider.pipelines.speculative.acceptance.verified import Verified, residual_probs
from outrider.pipelines.speculative.rng import DRAFT, FloatArray, KeyedRNG
from outrider.pipelines.speculative.tree import TokenProbs, Tree
from outrider.platform.core.segments import Readout, SamplingMetadata
from outrider.platform.sampling.grammar import is_token_allowed

DRAFT_TOP_K = 32  # guesses that a draft token is sampled from


def apply_sampling_params(guesses: TokenProbs, draw: SamplingMetadata) -> TokenProbs:
    """The drafter's odds under the request's temperature, filters and grammar, best first."""
    if (
        draw.adjustments and (allowed := draw.adjustments.token_bitmask) is not None
    ):  # dropping a sampled token later would be a bias
        guesses = {token: chance for token, chance in guesses.items() if is_token_allowed(allowed, token)}
    if not guesses:
        return {}
    logs = np.log(list(guesses.values()))
    weights = np.exp((logs - logs.max()) / draw.temperature)
    weights[draw.top_k or len(weights) :] = 0
    weights[1:][(weights.cumsum()[:-1] >= draw.top_p * weights.sum()) | (weights[1:] < draw.min_p)] = 0
    return normalised(dict(zip(guesses, weights.tolist(), strict=True)))


def normalised(weights: TokenProbs) -> TokenProbs:
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items() if weight}


def sample_token(odds: TokenProbs, dice: KeyedRNG) -> int:
    return list(odds)[dice.pick(np.fromiter(odds.values(), float))]


def sample_draft_token(
    guesses: TokenProbs, draw: SamplingMetadata, damped: int = 0, damping: float = 1.0
) -> tuple[int, TokenProbs]:
    """A token and the distribution that it came from: tempered, filtered, and with the `damped` best scaled down."""
    odds = apply_sampling_params(guesses, draw) or {next(iter(guesses)): 1.0}
    odds = normalised({t: q * damping if rank < damped else q for rank, (t, q) in enumerate(odds.items())}) or odds
    return sample_token(odds, KeyedRNG(draw.noise_key, DRAFT)), odds


def rejection_sampling(tree: Tree, readout: Readout, draws: Sequence[SamplingMetadata]) -> tuple[list[int], int]:
    """Token by token, for a chain or for a tree whose siblings differ."""
    verified = Verified(tree, readout, draws)
    return verified.descend(lambda row: rejection_sample_children(verified, row, verified.target(row)))


def rejection_sample_children(verified: Verified, row: int, p: FloatArray) -> int:
    """A draw from `p`. Each child in turn is accepted with chance p/q, or else p becomes what it had beyond q."""
    for token, child in verified.children(row).items():
        q = verified.odds(child)
        if verified.dice.flip(p[token] / q[token]):
            return token
        if (residual := residual_probs(p, q)).any():  # only rounding leaves nothing
            p = residual / residual.sum()
    return verified.dice.pick(p)
