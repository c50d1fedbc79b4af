"""SpecTr: independent chains, and at each token the k-sequential selection among those that are still alive."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from outrider.pipelines.registry.method import register
from outrider.pipelines.registry.requirements import (
    DRAFT_MODEL_OR_HEAD,
    Requirements,
)
from outrider.pipelines.registry.speculative import (
    SpeculativeMethod,
)
from outrider.pipelines.speculative.acceptance.rule import AcceptanceRule
from outrider.pipelines.speculative.acceptance.verified import Verified, residual_probs
from outrider.pipelines.speculative.draft_sampling import (
    TOP_K_DEVIATION,
)
from outrider.pipelines.speculative.drafter import Needs
from outrider.pipelines.speculative.drafters.multi_path import MultiPathDrafter, MultiPathOptions
from outrider.pipelines.speculative.rng import FloatArray
from outrider.pipelines.speculative.tree import Tree
from outrider.platform.core.segments import Readout, SamplingMetadata

_BISECTIONS = 16


def k_sequential(tree: Tree, readout: Readout, draws: Sequence[SamplingMetadata]) -> tuple[list[int], int]:
    verified = Verified(tree, readout, draws)
    return verified.descend(partial(_select, verified))


def _select(verified: Verified, row: int) -> int:
    """Each candidate in turn is accepted with chance p/q, divided so that no token is accepted more often than p."""
    children, p = verified.children(row), verified.target(row)
    candidates = sorted((turn, token) for token, child in children.items() for turn in verified.sample_indices(child))
    q = verified.odds(next(iter(children.values())))
    targets, drafts = p[list(q)], np.fromiter(q.values(), float)
    divisor = _divisor(targets, drafts, len(candidates))
    for _, token in candidates:
        if verified.dice.flip(p[token] / (divisor * q[token])):
            return token
    each = np.minimum(drafts, targets / divisor)
    residual = residual_probs(p, dict(zip(q, (each * _tries(each, len(candidates))).tolist(), strict=True)))
    return verified.dice.pick(residual if residual.any() else p)


def _divisor(p: FloatArray, q: FloatArray, candidates: int) -> float:
    """The least that is no less than the expected number of tries. Erring upwards costs only acceptance."""
    low, high = 1.0, float(candidates)
    for _ in range(_BISECTIONS if candidates > 1 else 0):
        middle = (low + high) / 2
        low, high = (middle, high) if _tries(np.minimum(q, p / middle), candidates) > middle else (low, middle)
    return high


def _tries(accepted: FloatArray, candidates: int) -> float:
    """How many are expected, if `accepted` is each token's chance of being both drawn and accepted in one."""
    failure = 1 - float(accepted.sum())
    return sum(failure**earlier for earlier in range(candidates))


register(
    SpeculativeMethod(
        name="spectr",
        summary="A small model samples independent chains, and each token is chosen among all that are still alive.",
        paper="Sun et al., SpecTr: Fast Speculative Decoding via Optimal Transport",
        deviations=f"The chains are checked as one tree, and not as a batch. {TOP_K_DEVIATION}",
        options=MultiPathOptions,
        drafter=MultiPathDrafter,
        rule=AcceptanceRule(k_sequential, "same-distribution", Needs(logits=True)),
        requires=Requirements(DRAFT_MODEL_OR_HEAD),
    )
)
