"""Block verification: a chain is judged as a whole, so a likely token can redeem an unlikely one before it."""

from collections.abc import Callable, Sequence

from outrider.pipelines.speculative.acceptance.verified import Verified, residual_probs
from outrider.pipelines.speculative.rng import FloatArray
from outrider.pipelines.speculative.tree import TokenProbs, Tree
from outrider.platform.core.segments import Readout, SamplingMetadata

# Given a row's children and the target's distribution there: the chain's next token, and what that was drawn from.
NextDraftToken = Callable[[dict[int, int], FloatArray], tuple[int, TokenProbs]]


def block_verification(tree: Tree, readout: Readout, draws: Sequence[SamplingMetadata]) -> tuple[list[int], int]:
    verified = Verified(tree, readout, draws)

    def first_child(children: dict[int, int], p: FloatArray) -> tuple[int, TokenProbs]:
        token = next(iter(children))
        return token, verified.odds(children[token])

    return verify_block(verified, first_child)


def verify_block(verified: Verified, onward: NextDraftToken) -> tuple[list[int], int]:
    """Keeps the longest prefix whose coin comes up. `weight` is the chance that a prefix is to be kept."""
    rows, weight, fallbacks = [0], 1.0, list[tuple[float, FloatArray]]()
    while weight and (children := verified.children(rows[-1])):
        p = verified.target(rows[-1])
        token, q = onward(children, p)
        residual = residual_probs(weight * p, q)
        spare = float(residual.sum())
        fallbacks.append((1.0 if weight == 1 else spare / (spare + 1 - weight), residual if spare else p))
        weight = min(1.0, weight * float(p[token]) / q[token])
        rows.append(children[token])
    if verified.dice.flip(weight):
        return rows, verified.target_token(rows[-1])
    kept = next(length for length in reversed(range(len(fallbacks))) if verified.dice.flip(fallbacks[length][0]))
    return rows[: kept + 1], verified.dice.pick(fallbacks[kept][1])
